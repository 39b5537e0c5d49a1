"""The structure of a pytree as JSON, and back, without pickle.

A description is the name of a record's entry (for a leaf), None, or a `Container`. A container's
keys alone are enough to rebuild a usable tree. Its type and its static data, written as a Python
literal, restore the original class too. That may fail, since the libraries that own them change.
"""

import ast
import collections
import contextlib
import sys
from collections.abc import Callable
from typing import Any, TypedDict

import jax
import numpy as np
from jax import tree_util

from jaxops._src.optim.paths import PyTree, key_name


class Container(TypedDict):
    """The description of a node that is not a leaf."""

    type: str  # "module:class"
    data: str | None  # None if it cannot be written as a literal
    keys: list[str]
    children: list["Description"]


Description = Container | str | None


def describe(tree: PyTree, describe_leaf: Callable[[np.ndarray], str]) -> Description:
    """The description of `tree`, with `describe_leaf(leaf)` for each leaf, in JAX's order."""
    if tree is None:
        return None
    if tree_util.all_leaves([tree]):
        return describe_leaf(tree)
    keys, children, (cls, data) = _one_level(tree)
    return {
        "type": f"{cls.__module__}:{cls.__qualname__}",
        "data": _literal(list(data) if cls is dict else data),
        "keys": keys,
        "children": [describe(child, describe_leaf) for child in children],
    }


def rebuild(description: Description, read_leaf: Callable[[str], np.ndarray]) -> PyTree:
    """The tree that `describe` was given. A node that cannot be rebuilt is an `OrderedDict`."""
    if description is None:
        return None
    if isinstance(description, str):
        return read_leaf(description)
    children = [rebuild(child, read_leaf) for child in description["children"]]
    if description["data"] is not None:
        with contextlib.suppress(Exception):  # another library's unflatten may raise anything
            node = _node(description["type"], ast.literal_eval(description["data"]), children)
            if _one_level(node)[0] == description["keys"]:
                return node
    if len(set(description["keys"])) < len(children):
        raise ValueError("record has a container with two keys alike, so one child would be lost")
    return collections.OrderedDict(zip(description["keys"], children, strict=True))


def _node(type_name: str, data: Any, children: list[object]) -> object:
    """A container of the named class. `data` is whatever that class keeps as its static data."""
    # Only a pytree class that the program has itself imported: a record never causes an import.
    module, name = type_name.split(":")
    outermost, *nested = name.split(".")
    cls = vars(sys.modules[module])[outermost]
    for part in nested:
        cls = vars(cls)[part]
    if cls is dict:
        return dict(zip(data, children, strict=True))
    if cls in (list, tuple):
        return cls(children)
    leaves = [jax.tree.structure(0)] * len(children)
    treedef = tree_util.PyTreeDef.from_node_data_and_children(
        tree_util.default_registry, (cls, data), leaves
    )
    return treedef.unflatten(children)


def _one_level(node: object) -> tuple[list[str], list[object], tuple[type, Any]]:
    """A container's keys, its children, and its class with its static data."""
    treedef: tree_util.PyTreeDef
    pairs, treedef = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    class_and_data = treedef.node_data()
    assert class_and_data is not None  # only a leaf has none
    return [key_name(path[0]) for path, _ in pairs], [x for _, x in pairs], class_and_data


def _literal(data: object) -> str | None:
    """`repr(data)` if that reads back as `data`, which a function or an object does not."""
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        if ast.literal_eval(repr(data)) == data:
            return repr(data)
    return None
