"""A record's manifest, checked before anything is built from it.

A checksum catches accidents, but anyone can compute one, so no part of a manifest is trusted.
"""

import json
import math
import re
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxops._src.optim.structure import Description

MAX_DEPTH = 128  # of nested containers, since the code that walks a tree is recursive
_MAX_AXES = 32
_DTYPE = re.compile(r"(u?int|b?float|complex)[0-9][0-9a-z_]*")


class Manifest(NamedTuple):
    """The class of the state, `structure`'s description of each field, and each leaf's type."""

    kind: str
    trees: dict[str, Description]
    arrays: dict[str, tuple[np.dtype, tuple[int, ...]]]


def parse(data: bytes) -> Manifest:
    """Reads a manifest, or raises `ValueError`."""
    try:
        members = json.loads(data.decode())
    except RecursionError:
        raise ValueError(f"containers are nested more than {MAX_DEPTH} deep") from None
    match members:
        case {"kind": str(kind), "trees": dict(trees), "arrays": dict(arrays)}:
            unused = set(arrays)
            for tree in trees.values():
                _check_tree(tree, unused, depth=0)
            if unused:
                raise ValueError(f"{min(unused)!r:.80} is in no tree")
            return Manifest(kind[:80], trees, {name: _array(name, arrays[name]) for name in arrays})
    raise ValueError("it needs a kind, trees and arrays")


def _check_tree(tree: object, unused: set[str], depth: int) -> None:
    """Checks a description, and takes each leaf that it names out of `unused`.

    A leaf may appear only once, or a small record could name one array until memory ran out.
    """
    match tree:
        case None:
            pass
        case str(name):
            if name not in unused:
                raise ValueError(f"the leaf {name!r:.80} is not in arrays, or appears twice")
            unused.remove(name)
        case {"type": str(), "data": str() | None, "keys": list(keys), "children": list(children)}:
            if depth == MAX_DEPTH:
                raise ValueError(f"containers are nested more than {MAX_DEPTH} deep")
            if len(keys) != len(children) or not all(isinstance(key, str) for key in keys):
                raise ValueError("a container needs one key, a string, for each child")
            for child in children:
                _check_tree(child, unused, depth + 1)
        case _:
            raise ValueError("a container needs a type, data, keys and children")


def _array(name: str, description: object) -> tuple[np.dtype, tuple[int, ...]]:
    """A leaf's dtype and shape. The bounds keep NumPy from failing on an absurd shape."""
    match description:
        case {"dtype": str(dtype), "shape": list(shape)} if (
            _DTYPE.fullmatch(dtype)
            and hasattr(jnp, dtype)
            and len(shape) <= _MAX_AXES
            and all(type(size) is int and 0 <= size < 2**48 for size in shape)
            and math.prod(filter(None, shape)) < 2**48
        ):
            return np.dtype(getattr(jnp, dtype)), tuple(shape)
    raise ValueError(f"{name!r:.80} needs a numeric dtype and a shape of whole numbers")
