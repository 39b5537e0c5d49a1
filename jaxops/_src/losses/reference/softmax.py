"""The definition of the cross-entropy."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._src.backend.op import Arrays
from jaxops._src.losses.spec import LogitsArgs, LossSpec


def cross_entropy(spec: LossSpec, args: LogitsArgs) -> Arrays:
    """The loss of `Targets`, from whole logits."""
    labels, weight, label_weight, class_weights = args.targets
    logits = jnp.moveaxis(args.logits.astype(weight.dtype), spec.axis, -1)
    classes, smoothing, counted = logits.shape[-1], spec.label_smoothing, weight != 0
    surprisal, lse = surprisals(jnp.where(counted[..., None], logits, 0), spec.soft_cap)

    spread = jnp.full_like(logits, smoothing / classes)
    if args.targets.soft:
        labels = jnp.moveaxis(labels.astype(weight.dtype), spec.axis, -1)
        spread += (1 - smoothing) * jnp.where(counted[..., None], labels, 0)
    if class_weights is not None:
        spread *= jnp.broadcast_to(class_weights, logits.shape)
    masked = (spread == 0) & jnp.isinf(surprisal)  # 0 log 0 is 0
    loss = weight * jnp.sum(spread * jnp.where(masked, 0, surprisal), -1)
    if not args.targets.soft and smoothing < 1:
        at_label = jnp.where(_class_index(logits) == labels[..., None], surprisal, 0).sum(-1)
        loss += label_weight * (1 - smoothing) * at_label
    if spec.z_loss:
        loss += label_weight * spec.z_loss * lse**2
    loss = loss.sum() if spec.summed else loss
    if not spec.aux:
        return (loss,)
    # Positions that do not count have a log-sum-exp too, but their NaN must not reach a gradient.
    raw = lax.stop_gradient(surprisals(logits, spec.soft_cap)[1])
    finite = jnp.isfinite(raw)
    _, lse = surprisals(jnp.where(finite[..., None], logits, 0), spec.soft_cap)
    return loss, jnp.where(finite, lse, raw)


def surprisals(
    logits: jax.Array, soft_cap: float | None = None, scale: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """`-log softmax(scale * capped logits)`, and the log-sum-exp, which is valid without a scale.

    The largest term of the sum is exactly 1. It is left out, and `log1p` adds it back, so that the
    small terms are not rounded away when one class is nearly certain.
    """
    if soft_cap is not None:
        logits = jnp.where(jnp.isneginf(logits), -jnp.inf, soft_cap * jnp.tanh(logits / soft_cap))
    top = _class_index(logits) == lax.argmax(logits, logits.ndim - 1, jnp.int32)[..., None]
    peak = jnp.where(top, logits, 0).sum(-1, keepdims=True)
    below = jnp.where(top & jnp.isfinite(peak), 0, peak - logits)
    if scale is not None:  # a masked class must not put `0 * inf` in the scale's gradient
        masked = jnp.isinf(below)
        below = jnp.where(masked, below, jnp.where(masked, 0, below) * scale)
    # `0 * below` is 0, but passes on the NaN of a row whose peak is not finite.
    log_sum = jnp.log1p(jnp.where(top, 0 * below, jnp.exp(-below)).sum(-1, keepdims=True))
    return log_sum + below, jnp.where(jnp.isneginf(peak), peak, peak + log_sum)[..., 0]


def not_negative(loss: jax.Array) -> jax.Array:
    """Raises to 0 a loss that rounding took just below it, and leaves its derivatives alone."""
    return loss - lax.stop_gradient(jnp.minimum(loss, 0))


def _class_index(logits: jax.Array) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
