"""One RMSProp step for one array."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._src import checks
from jaxops._src.optim import rounding
from jaxops._src.optim.hyperparameters import Scalar, cast
from jaxops._src.optim.options import Options


class Slots(NamedTuple):
    """The state of one array. A slot is None if its option is off."""

    square_avg: jax.Array
    grad_avg: jax.Array | None
    buf: jax.Array | None


def step(
    options: Options,
    rate: Scalar,
    grad: jax.Array,
    param: jax.Array | None,
    slots: Slots,
    seeds: Iterator[jax.Array],
) -> tuple[jax.Array, Slots]:
    """Returns the update and the new slots. `param` is None where no weight decay applies."""
    if jnp.iscomplexobj(slots.square_avg):
        # A complex mean square holds one average for each part, as in PyTorch.
        parts = (jax.tree.map(part, (grad, param, slots)) for part in (jnp.real, jnp.imag))
        real, imag = (step(options, rate, g, p, s, seeds) for g, p, s in parts)
        update, slots = jax.tree.map(lax.complex, real, imag)
        return update, slots

    dtype = checks.accumulator_dtype(jnp.finfo(grad.dtype).dtype, slots.square_avg.dtype)
    wide = jnp.promote_types(dtype, jnp.complex64) if jnp.iscomplexobj(grad) else dtype
    rate, decay, momentum, eps, weight_decay = (
        cast(value, dtype)
        for value in (rate, options.decay, options.momentum, options.eps, options.weight_decay)
    )

    is_rounded = any(slot is not None and slot.dtype == jnp.bfloat16 for slot in slots)
    seed = next(seeds) if is_rounded else None

    def store(value: jax.Array, old: jax.Array, stream: int) -> jax.Array:
        """A slot's new value in its own dtype. `stream` gives each slot its own rounding noise."""
        if seed is None or old.dtype != jnp.bfloat16:
            return value.astype(old.dtype)
        rounded: jax.Array = rounding.round_with_stream(value, seed, stream)
        return rounded

    # Each line reads the new, stored value of the slots before it, and the old value of its own
    # slot alone. Any other use of an old value makes XLA copy the donated buffer that holds it.
    square_avg, grad_avg, buf = slots
    g = grad.astype(wide)
    if param is not None and not options.decoupled_weight_decay:
        g = g + weight_decay * param.astype(wide)

    if grad_avg is None:
        fresh = (1 - decay) * _abs_square(g)
    else:
        # This keeps the variance itself: `E[g^2] - E[g]^2` cancels, and can round below zero.
        grad_avg = store(decay * grad_avg.astype(wide) + (1 - decay) * g, grad_avg, stream=2)
        fresh = _variance_weight(decay) * _abs_square(g - grad_avg.astype(wide))
    square_avg = store(decay * square_avg.astype(dtype) + fresh, square_avg, stream=1)

    # The floor keeps eps=0, and the derivative of the root, finite at a zero gradient.
    v, floor = square_avg.astype(dtype), jnp.finfo(dtype).tiny
    if options.eps_in_sqrt:
        u = g * lax.rsqrt(jnp.maximum(v + eps, floor))
    else:
        u = g / (jnp.sqrt(jnp.maximum(v, floor)) + eps)

    if options.lr_in_momentum:
        u = rate * u
    if buf is not None:
        buf = store(momentum * buf.astype(wide) + u, buf, stream=3)
        u = u + momentum * buf.astype(wide) if options.nesterov else buf.astype(wide)
    update = -u if options.lr_in_momentum else -rate * u
    if param is not None and options.decoupled_weight_decay:
        update = update - rate * weight_decay * param.astype(wide)
    return update.astype(grad.dtype), Slots(square_avg, grad_avg, buf)


def _abs_square(x: jax.Array) -> jax.Array:
    return x.real * x.real + x.imag * x.imag if jnp.iscomplexobj(x) else x * x


def _variance_weight(decay: Scalar) -> Scalar:
    """`(1 - decay) / decay`; or 0 at decay 0, where the mean is the gradient itself."""
    if isinstance(decay, float):
        return (1 - decay) / decay if decay else 0.0
    return (1 - decay) / jnp.where(decay > 0, decay, jnp.inf)
