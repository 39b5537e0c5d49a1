"""Lets `nnx.tabulate` print an `RnnState`.

Flax's table fails on any named tuple inside a plain one, such as `(y, state)`, and has no public
hook. Returning other types would break users' `vjp`s and carries, so the table is shown a dict.
"""

import functools

import jax
from flax.nnx import summary

from jaxops._src.rnn.arguments import RnnState


def _is_state(node: object) -> bool:
    return isinstance(node, RnnState)


def show_states_as_dicts() -> None:
    """Wraps the function that formats a cell of the table. It changes no other value."""
    format_cell = getattr(summary, "_as_yaml_str", None)
    if format_cell is None:
        return

    @functools.wraps(format_cell)
    def wrapped(value: object) -> str:
        shown = jax.tree.map(lambda n: n._asdict() if _is_state(n) else n, value, is_leaf=_is_state)
        return str(
            format_cell(shown if any(map(_is_state, jax.tree.leaves(value, _is_state))) else value)
        )

    summary._as_yaml_str = wrapped
