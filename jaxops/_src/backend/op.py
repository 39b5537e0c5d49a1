"""What a family hands to the back end: an op, and its implementations."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaxops._src import checks

Arrays = tuple[jax.Array, ...]


@dataclasses.dataclass(frozen=True)
class Target:
    """What a call is being lowered for. The default asks for portable code."""

    platform: str = "any"  # "cpu", "cuda", "rocm", "tpu", or "any" for several at once
    devices: int = 1  # how many the compiler may partition this call over
    exporting: bool = False

    def operand_dtype(self, dtype: Any) -> Any:
        """For matrix products. XLA on a CPU widens half precision at each use, if it can at all."""
        return checks.accumulator_dtype(dtype) if self.platform == "cpu" else dtype


def no_objection(spec: Any, args: Any) -> None:
    """The default for `Implementation.lacks` and `Implementation.slower`."""


@dataclasses.dataclass(frozen=True)
class Implementation:
    """One way to compute an op. `spec` is its frozen description, `args` a pytree of arrays.

    Attributes:
        forward: `(spec, target, args, wanted) -> (outputs, saved)`, two tuples of arrays.
            `wanted` is None, or `args` with a bool per array: whether its gradient will be
            asked for. `saved` is empty for None. All implementations save the same things,
            because the two passes may be lowered for different targets.
        backward: `(spec, target, args, wanted, saved, cotangents) -> gradients`, shaped like
            `args`. A cotangent is None where it is zero. The reference supplies any wanted
            gradient that is left None.
        lacks: `(spec, args) ->` what this call needs that is not supported, or None.
        slower: `(spec, args) ->` why this should not be the default for the call, or None.
    """

    name: str
    forward: Callable[..., tuple[Arrays, Arrays]]
    backward: Callable[..., Any] | None = None
    lacks: Callable[[Any, Any], str | None] = no_objection
    slower: Callable[[Any, Any], str | None] = no_objection


@dataclasses.dataclass(frozen=True)
class Op:
    """A function with a definition and faster ways to compute it.

    Attributes:
        reference: `(spec, args) -> outputs` in plain JAX.
        implementations: Fastest first. The last is "xla", which supports every call.
        smooth: Stands in for `reference` in forward-mode and higher derivatives.
        tangent: `(spec, args, tangents) -> output tangents`, where differentiating the
            reference would be slow. A tangent is None where it is zero.
        is_linear: `(spec, flags) ->` whether the op is linear in the flagged arguments, so
            that `jax.linear_transpose` may be applied to it.
        example_axes: `spec -> (axes of args, of outputs, of saved)`: where each array holds
            independent examples, or None for a weight. `vmap` folds its axis into these.
    """

    name: str
    reference: Callable[[Any, Any], Arrays]
    implementations: tuple[Implementation, ...]
    smooth: Callable[[Any, Any], Arrays] | None = None
    tangent: Callable[[Any, Any, Any], Arrays] | None = None
    is_linear: Callable[[Any, Any], bool] = lambda spec, flags: False
    example_axes: Callable[[Any], tuple[Any, tuple[int, ...], tuple[int, ...]]] | None = None
