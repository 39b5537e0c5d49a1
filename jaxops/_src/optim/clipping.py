"""Gradient clipping by the norm of each array."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxops._src.optim import slots
from jaxops._src.optim.hyperparameters import Scalar, as_scalar, cast
from jaxops._src.optim.paths import PyTree, map_by_path

if TYPE_CHECKING:
    import optax


def clip_by_tensor_norm(max_norm: ArrayLike) -> optax.GradientTransformation:
    """Scales down each gradient array whose L2 norm exceeds `max_norm`, as burn does.

    Each array `g` becomes `g * min(1, max_norm / norm(g))`, with the same shape and dtype. Unlike
    in `optax.clip_by_global_norm`, one large gradient does not shrink the others. The norm is
    taken in at least float32, and does not overflow.

    Args:
        max_norm: A scalar above 0.

    Returns:
        A stateless transformation, to go before the optimizer in `optax.chain`.

    Example:
        >>> clip = jaxops.clip_by_tensor_norm(1.0)
        >>> grads = [jnp.array([3.0, 4.0]), jnp.array([0.5])]
        >>> clipped, _ = clip.update(grads, clip.init(grads))
        >>> print(np.round(clipped[0].tolist(), 3), clipped[1])
        [0.6 0.8] [0.5]
    """
    import optax  # here, since importing it takes half a second and the other ops do not need it

    limit = as_scalar("max_norm", max_norm)
    if not isinstance(max_norm, jax.core.Tracer) and np.asarray(max_norm) == 0:
        raise ValueError("max_norm must be above 0, got 0, which would erase every gradient")

    def clip_all(updates: object, params: object) -> PyTree:
        with jax.named_scope("clip_by_tensor_norm"), jax.numpy_dtype_promotion("standard"):
            return map_by_path(
                lambda path, grad: _clip(slots.as_trainable("updates", path, grad), limit), updates
            )

    return optax.stateless(clip_all)


def _clip(grad: jax.Array, max_norm: Scalar) -> jax.Array:
    g = grad.astype(slots.average_dtype(grad.dtype))
    info = jnp.finfo(g.dtype)
    # In units of the largest element, the squares neither overflow nor vanish. The bounds keep
    # the unit's reciprocal, which XLA multiplies by, a normal number.
    peak = jnp.max(jnp.abs(lax.stop_gradient(g)), initial=0)
    unit = jnp.clip(peak, info.tiny, 1 / info.tiny)
    g = g / unit
    norm = jnp.sqrt(jnp.maximum(jnp.sum((g * g.conj()).real), info.eps**2))
    factor = cast(max_norm, info.dtype) / norm
    # The true norm is `unit * norm`, so this asks whether it exceeds `max_norm`.
    return jnp.where(unit > factor, (g * factor).astype(grad.dtype), grad)
