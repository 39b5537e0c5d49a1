"""The record: named pytrees of arrays as one flat, versioned, checksummed dict of NumPy arrays.

docs/rmsprop.md specifies the format. Records outlive this code: a change to what is written needs
a new `VERSION`, and every older one must still open. The keys and dtypes of a record never depend
on the values in the state, so that any record can be the target when restoring a later one.
"""

import json
import math
import zlib
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src import checks
from jaxops._src.optim import encoding, structure
from jaxops._src.optim.paths import PyTree

VERSION = 1

Record = dict[str, np.ndarray]


def write(
    kind: str, trees: Mapping[str, PyTree], precision: str, exact: Collection[str] = ()
) -> Record:
    """Records `trees`, whose leaves are NumPy arrays. Entries in `exact` lose nothing at half."""
    checks.check_choice("precision", precision, ("half", "full", "double"))
    record: Record = {}
    arrays: dict[str, Any] = {}

    def describe(field: str) -> Any:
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
    record["manifest"] = np.frombuffer(text.encode(), np.uint8).copy()
    checksums = np.array([_checksum(record[name]) for name in sorted(record)], np.uint32)
    return {"version": np.array(VERSION, np.int32), "checksums": checksums, **record}


def read(kind: str, record: Any) -> dict[str, PyTree]:
    """The trees in a record, with NumPy arrays as leaves."""
    if not isinstance(record, Mapping):
        raise TypeError(f"record must be the dict from to_record, got {type(record).__name__}")
    _check_version(_entry(record, "version"))
    try:
        manifest = json.loads(_entry(record, "manifest").tobytes())
        stored = [name for name, array in manifest["arrays"].items() if math.prod(array["shape"])]
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, AttributeError) as error:
        raise _damaged(f"its 'manifest' cannot be read ({error})") from None
    _check_entries(record, stored)
    if manifest["kind"] != kind:
        raise ValueError(
            f"record holds an {manifest['kind']}, not an {kind}; "
            f"open it with {manifest['kind']}.from_record"
        )

    def read_leaf(name: str) -> np.ndarray:
        array = manifest["arrays"][name]
        dtype = jnp.dtype(array["dtype"])
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise ValueError(
                f"record holds {dtype} state, which JAX would now round to 32 bits; first call "
                "jax.config.update('jax_enable_x64', True)"
            )
        if name not in record:
            return np.zeros(array["shape"], dtype)
        return encoding.decode(_entry(record, name), dtype)

    return {field: structure.rebuild(tree, read_leaf) for field, tree in manifest["trees"].items()}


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


def _check_entries(record: Mapping[str, Any], stored: list[str]) -> None:
    names = sorted([*stored, "manifest"])
    checksums = _entry(record, "checksums")
    if (checksums.dtype.name, checksums.shape) != ("uint32", (len(names),)):
        raise _damaged(f"its 'checksums' are not {len(names)} uint32 values, one for each entry")
    expected = dict(zip(names, checksums, strict=True))
    for name in ("manifest", *stored):  # the manifest first: it says which others there should be
        if _checksum(_entry(record, name)) != expected[name]:
            raise _damaged(f"the values, shape or dtype of {name!r} do not match its checksum")
    for name in record.keys() - {*names, "version", "checksums"}:
        raise _damaged(f"it has an entry {name!r} that its manifest does not list")


def _entry(record: Mapping[str, Any], name: str) -> np.ndarray:
    if name not in record:
        raise _damaged(f"it has no {name!r}")
    array = np.asarray(record[name])
    if array.dtype.kind not in "iuf":
        raise _damaged(f"{name!r} has dtype {array.dtype}, which no record uses")
    return array


def _checksum(array: np.ndarray) -> int:
    header = f"{array.dtype.name}:{','.join(map(str, array.shape))}:".encode()
    data = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
    return zlib.crc32(data.data, zlib.crc32(header))


def _damaged(cause: str) -> ValueError:
    return ValueError(f"record is damaged, or did not come from to_record: {cause}")
