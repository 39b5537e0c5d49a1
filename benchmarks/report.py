"""Prints the benchmark's results as Markdown tables."""

import argparse
import json
import pathlib
import statistics

from benchmarks.records import Results, Row, by_family, rival_ratio


def tables(results: Results) -> str:
    ceilings = results["ceilings"]
    parts = [
        f"{results['machine']}\n"
        f"ceilings: {ceilings['flops'] / 1e9:.0f} GFLOP/s, {ceilings['bytes'] / 1e9:.0f} GB/s"
    ]
    for family, rows in by_family(results["rows"]).items():
        parts += [f"### {family}", family_table(rows, ceilings)]
    return "\n\n".join([*parts, "### Summary", summary_table(results["rows"])])


def family_table(rows: list[Row], ceilings: dict[str, float]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row["contenders"]))
    peer = next((name for name in ("optax", "Flax", "lax") if name in names), None)
    both = "jaxops" + (f" / {peer}" if peer else "")
    head = ["Shape", "Pass", *(f"{name} ms" for name in names), "Speed-up", "Of ceiling"]
    lines = [[*head, f"Scratch MiB, {both}", f"Compile s, {both}"]]
    for row in rows:
        found, ratio = row["contenders"], rival_ratio(row)
        pair = [found[name] for name in ("jaxops", peer) if name in found]
        shares = {
            kind: row[kind] / found["jaxops"]["seconds"] / ceilings[kind] for kind in ceilings
        }
        bound = max(shares, key=shares.__getitem__)
        lines.append(
            [
                row["shape"],
                row["mode"],
                *(_figure(1e3 * found[name]["seconds"]) if name in found else "" for name in names),
                f"**{ratio:.2f}**" if ratio else "",
                f"{shares[bound]:.0%} {'FLOP' if bound == 'flops' else 'bandwidth'}",
                " / ".join(_figure((each["scratch_bytes"] or 0) / 2**20) for each in pair),
                " / ".join(f"{each['compile_seconds']:.2f}" for each in pair),
            ]
        )
    return _markdown(lines)


def summary_table(rows: list[Row]) -> str:
    groups: dict[tuple[str, str, str], list[float]] = {}
    for row in rows:
        found, key = row["contenders"], (row["family"], row["mode"])
        if ratio := rival_ratio(row):
            rivals = " or ".join(name for name in row["rivals"] if name in found)
            groups.setdefault((*key, rivals), []).append(ratio)
        for peer in ("Flax", "lax"):
            if peer in found:
                groups.setdefault((*key, peer), []).append(found[peer]["ratio"])
        if "lax" in found and "xla" in found:
            ratio = found["lax"]["ratio"] / found["xla"]["ratio"]
            groups.setdefault((*key, 'lax, for "xla"'), []).append(ratio)
    lines = [["Family", "Pass", "Against", "Geometric mean", "Worst shape"]]
    for key, ratios in groups.items():
        lines.append([*key, f"{statistics.geometric_mean(ratios):.2f}", f"{min(ratios):.2f}"])
    return _markdown(lines)


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def _markdown(lines: list[list[str]]) -> str:
    lines = [lines[0], ["---"] * len(lines[0]), *lines[1:]]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", type=pathlib.Path, help="a file that --json wrote")
    print(tables(json.loads(parser.parse_args().results.read_bytes())))


if __name__ == "__main__":
    main()
