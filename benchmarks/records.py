"""What one run of the benchmark records, which is also the format of its JSON."""

from collections.abc import Sequence
from typing import TypedDict


class Figures(TypedDict):
    """One contender on one job."""

    seconds: float
    ratio: float  # its time over jaxops'
    scratch_bytes: int | None
    compile_seconds: float | None


class Row(TypedDict):
    """One pass of one shape."""

    family: str
    shape: str
    mode: str
    rivals: Sequence[str]
    flops: float
    bytes: float
    contenders: dict[str, Figures]


class Results(TypedDict):
    machine: str
    ceilings: dict[str, float]  # "flops" and "bytes", each per second
    rows: list[Row]


def rival_ratio(row: Row) -> float | None:
    """The fastest rival's time over jaxops', or None if no rival ran."""
    found = row["contenders"]
    return min((found[name]["ratio"] for name in row["rivals"] if name in found), default=None)


def by_family(rows: list[Row]) -> dict[str, list[Row]]:
    families: dict[str, list[Row]] = {}
    for row in rows:
        families.setdefault(row["family"], []).append(row)
    return families
