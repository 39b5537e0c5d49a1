"""The record: named pytrees of arrays as one flat, versioned, checksummed dict of NumPy arrays.

docs/rmsprop.md specifies the format. Records outlive this code: a change to what is written needs
a new `VERSION`, and every older one must still open. The keys and dtypes of a record never depend
on the values in the state, so that any record can be the target when restoring a later one.
"""

import json
import zlib
from collections.abc import Collection, Mapping

import jax
import numpy as np

from jaxops._src import checks
from jaxops._src.optim import encoding, structure
from jaxops._src.optim import manifest as manifests
from jaxops._src.optim.paths import PyTree

VERSION = 1

Record = dict[str, np.ndarray]


def write(
    kind: str, trees: Mapping[str, object], precision: str, exact: Collection[str] = ()
) -> Record:
    """Records `trees`, whose leaves are NumPy arrays.

    The entries that `exact` names keep all 32 bits even at the precision "half".
    """
    checks.check_choice("precision", precision, ("half", "full", "double"))
    record: Record = {}
    arrays: dict[str, object] = {}

    def describe(field: str) -> structure.Description:
        first = len(arrays)

        def add(array: np.ndarray) -> str:
            name = entry_name(field, len(arrays) - first)
            arrays[name] = {"dtype": array.dtype.name, "shape": array.shape}
            if array.size:  # Orbax refuses empty arrays
                record[name] = encoding.encode(name, array, precision, exact=name in exact)
            return name

        return structure.describe(trees[field], add)

    described = {field: describe(field) for field in trees}
    manifest = {"kind": kind, "precision": precision, "trees": described, "arrays": arrays}
    text = json.dumps(manifest, separators=(",", ":"))
    manifests.parse(text.encode())  # A record that could not be opened must not be written.
    record["manifest"] = np.frombuffer(text.encode(), np.uint8).copy()
    checksums = np.array([_checksum(record[name]) for name in sorted(record)], np.uint32)
    return {"version": np.array(VERSION, np.int32), "checksums": checksums, **record}


def read(kind: str, record: Mapping[str, object], fields: Collection[str]) -> dict[str, PyTree]:
    """The trees in a record, which has at least `fields`, with NumPy arrays as leaves."""
    if not isinstance(record, Mapping):
        raise TypeError(f"record must be the dict from to_record, got {type(record).__name__}")
    _check_version(_entry(record, "version"))
    text, checksums = _entry(record, "manifest"), _entry(record, "checksums")
    # Only the manifest can tell which of the checksums is its own, so here any match will do.
    if checksums.dtype != np.uint32 or _checksum(text) not in checksums:
        raise _damaged("'manifest' does not match its checksum in 'checksums'")
    try:
        found = manifests.parse(text.tobytes())
    except ValueError as error:
        raise _damaged(f"its 'manifest' cannot be read: {error}") from None
    _check_entries(record, [name for name, (_, shape) in found.arrays.items() if all(shape)])
    if found.kind != kind:
        raise ValueError(
            f"record holds an {found.kind}, not an {kind}; open it with {found.kind}.from_record"
        )
    if missing := [field for field in fields if field not in found.trees]:
        raise _damaged(f"its 'manifest' has no {missing[0]}")

    def read_leaf(name: str) -> np.ndarray:
        dtype, shape = found.arrays[name]
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise ValueError(
                f"record holds {dtype} state, which JAX would now round to 32 bits; first call "
                "jax.config.update('jax_enable_x64', True)"
            )
        if not all(shape):
            return np.zeros(shape, dtype)
        stored = _entry(record, name)
        if not encoding.fits(stored, dtype, shape):
            raise _damaged(f"{name!r} does not hold the {dtype}{list(shape)} of its 'manifest'")
        return encoding.decode(stored, dtype)

    return {field: structure.rebuild(tree, read_leaf) for field, tree in found.trees.items()}


def entry_name(field: str, leaf_number: int) -> str:
    """The key of one array in a record."""
    return f"{field}_{leaf_number}"


def _check_version(version: np.ndarray) -> None:
    if version.size != 1 or version.dtype.kind not in "iu" or version.item() < 1:
        raise _damaged(f"its 'version' is {version!r}, not a positive integer")
    if version.item() > VERSION:
        raise ValueError(
            f"record has format version {version.item()}, from a newer jaxops; this one reads up "
            f"to version {VERSION}. Upgrade jaxops"
        )


def _check_entries(record: Mapping[str, object], stored: list[str]) -> None:
    names = sorted([*stored, "manifest"])
    checksums = _entry(record, "checksums")
    if (checksums.dtype.name, checksums.shape) != ("uint32", (len(names),)):
        raise _damaged(f"its 'checksums' are not {len(names)} uint32 values, one for each entry")
    expected = dict(zip(names, checksums, strict=True))
    for name in names:
        if _checksum(_entry(record, name)) != expected[name]:
            raise _damaged(f"the values, shape or dtype of {name!r} do not match its checksum")
    if unlisted := record.keys() - {*names, "version", "checksums"}:
        raise _damaged(f"it has an entry {unlisted.pop()!r} that its manifest does not list")


def _entry(record: Mapping[str, object], name: str) -> np.ndarray:
    if name not in record:
        raise _damaged(f"it has no {name!r}")
    try:
        array = np.asarray(record[name])
    except (TypeError, ValueError):
        raise _damaged(f"{name!r} is not an array") from None
    if array.dtype.kind not in "iuf":
        raise _damaged(f"{name!r} has dtype {array.dtype}, which no record uses")
    return array


def _checksum(array: np.ndarray) -> int:
    header = f"{array.dtype.name}:{','.join(map(str, array.shape))}:".encode()
    data = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
    return zlib.crc32(data.data, zlib.crc32(header))


def _damaged(cause: str) -> ValueError:
    return ValueError(f"record is damaged, or did not come from to_record: {cause}")
