"""The three matrix products of the linear loss, for a tile `x` of shape `[blocks, tokens, D]`.

The kernel is `[D, classes]`, or `[D, blocks, classes]` where the classes are tiled too.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._src import checks
from jaxops._src.backend.target import Target
from jaxops._src.losses.spec import LinearArgs, LossSpec, Targets
from jaxops._src.losses.tiling import Axis, Window


@dataclasses.dataclass(frozen=True)
class Products:
    """Products of narrow operands, with wide results."""

    precision: lax.Precision | None
    narrow: Any
    wide: Any
    gain: jax.Array | None  # lifts the logits' gradient clear of float16's underflow

    @classmethod
    def of(cls, spec: LossSpec, target: Target, args: LinearArgs) -> "Products":
        """For one call."""
        narrow, gain = checks.common_dtype(args.x.dtype, args.kernel.dtype), None
        narrow = target.operand_dtype(narrow)
        if narrow == jnp.float16:
            weights = jnp.maximum(abs(args.targets.weight), abs(args.targets.label_weight))
            largest = jnp.nanmax(weights, initial=0)
            gain = 256 / jnp.where(largest > 0, largest, 1)
        return cls(spec.precision, narrow, args.targets.weight.dtype, gain)

    def logits(self, x: jax.Array, kernel: jax.Array, bias: jax.Array | None) -> jax.Array:
        """`x @ kernel + bias`."""
        logits = self._dot(x, kernel, (2,), (0,))
        return logits if bias is None else logits + bias.astype(self.wide)[None, None]

    def for_x(self, dlogits: jax.Array, kernel: jax.Array, targets: Targets) -> jax.Array:
        """The gradient of `x`."""
        classes = range(1, kernel.ndim)
        dx = self._dot(self._lifted(dlogits), kernel, [axis + 1 for axis in classes], classes)
        return jnp.where(targets.weight[..., None] != 0, self.lowered(dx), 0)

    def for_kernel(self, dlogits: jax.Array, x: jax.Array, targets: Targets) -> jax.Array:
        """Each block's term of the kernel's gradient, times `gain`: see `lowered`."""
        x = jnp.where(targets.weight[..., None] != 0, x, 0)  # NaN there would survive a zero
        x, dlogits = self._formed(x), self._lifted(dlogits)
        if x.shape[0] == 1:
            return self._dot(x[0], dlogits[0], (0,), (0,))[None]
        return self._dot(x, dlogits, (1,), (1,), batch=(0,))

    def lowered(self, gradient: jax.Array) -> jax.Array:
        """Takes the `gain` out again."""
        return gradient if self.gain is None else gradient / self.gain

    def _lifted(self, dlogits: jax.Array) -> jax.Array:
        return self._formed(dlogits if self.gain is None else dlogits * self.gain)

    def _formed(self, operand: jax.Array) -> jax.Array:
        """XLA's GPU back end would fuse its making into each product, and fails to tile some."""
        return lax.optimization_barrier(operand.astype(self.narrow))

    def _dot(self, a: jax.Array, b: jax.Array, a_axes: Any, b_axes: Any, batch: Any = ()) -> Any:
        return lax.dot_general(
            a.astype(self.narrow),
            b.astype(self.narrow),
            ((tuple(a_axes), tuple(b_axes)), (batch, batch)),
            self.precision,
            self.wide,
        )


def sum_of_terms(terms: Any) -> Any:
    """Adds up the blocks' terms of a gradient, if any. With tokens sharded, an all-reduce."""
    if terms is None:
        return None
    return terms[0] if len(terms) == 1 else lax.reduce_sum(terms, (0,))


def token_tile(tokens: Axis, window: Window, args: LinearArgs) -> tuple[jax.Array, Targets]:
    """A tile of `x` and of the targets, in which tokens seen before do not count."""
    x, labels, *weights = (
        window.take(tokens.split(each), 1) for each in (args.x, *args.targets[:3])
    )
    if window.new is not None:
        weights = [jnp.where(window.new[None], each, 0) for each in weights]
    return x, Targets(labels, weights[0], weights[1], args.targets.class_weights)
