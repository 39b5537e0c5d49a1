"""Lets `nnx.tabulate` print an `RnnState`.

Flax's table fails on any named tuple inside a plain one, such as `(y, state)`, and has no public
hook. Returning other types would break users' `vjp`s and carries, so the table is shown a dict.
"""

import functools

import jax
from flax.nnx import summary

from jaxops._src.rnn.state import RnnState


def _is_state(node: object) -> bool:
    return isinstance(node, RnnState)


def _as_dict(node: object) -> object:
    return node._asdict() if isinstance(node, RnnState) else node


def show_states_as_dicts() -> None:
    """Wraps the function that formats a cell of the table. It changes no other value."""
    format_cell = getattr(summary, "_as_yaml_str", None)
    if format_cell is None:
        return

    @functools.wraps(format_cell)
    def wrapped(value: object) -> str:
        if any(map(_is_state, jax.tree.leaves(value, _is_state))):
            value = jax.tree.map(_as_dict, value, is_leaf=_is_state)
        return str(format_cell(value))

    summary._as_yaml_str = wrapped
