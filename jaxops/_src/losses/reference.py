"""The definitions of the losses."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._src import checks
from jaxops._src.backend.op import Arrays
from jaxops._src.losses.spec import LinearArgs, LogitsArgs, LossSpec


def cross_entropy(spec: LossSpec, args: LogitsArgs) -> Arrays:
    """The loss of `Targets`, from whole logits."""
    labels, weight, label_weight, class_weights = args.targets
    logits = jnp.moveaxis(args.logits.astype(weight.dtype), spec.axis, -1)
    classes, smoothing, counted = logits.shape[-1], spec.label_smoothing, weight != 0
    surprisal, lse = _surprisal(spec, jnp.where(counted[..., None], logits, 0))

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
    raw = lax.stop_gradient(_surprisal(spec, logits)[1])
    finite = jnp.isfinite(raw)
    return loss, jnp.where(
        finite, _surprisal(spec, jnp.where(finite[..., None], logits, 0))[1], raw
    )


def linear_cross_entropy(spec: LossSpec, args: LinearArgs) -> Arrays:
    """The same loss, of `x @ kernel + bias`."""
    wide, narrow = args.targets.weight.dtype, checks.common_dtype(args.x.dtype, args.kernel.dtype)
    usable = ((args.targets.weight != 0) | jnp.isfinite(args.x).all(-1))[:, None]
    logits = jnp.dot(
        jnp.where(usable, args.x, 0).astype(narrow),
        args.kernel.astype(narrow),
        precision=spec.precision,
        preferred_element_type=wide,
    )
    if args.bias is not None:
        logits += args.bias.astype(wide)[None]
    logits = jnp.where(usable, logits, jnp.nan)
    outputs = cross_entropy(spec, LogitsArgs(logits, args.targets))
    return (*outputs, lax.argmax(logits, 1, jnp.int32)) if spec.aux else outputs


def _surprisal(spec: LossSpec, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`-log softmax` and the log-sum-exp, leaving the largest term out of the sum for accuracy."""
    if spec.soft_cap is not None:
        capped = spec.soft_cap * jnp.tanh(logits / spec.soft_cap)
        logits = jnp.where(jnp.isneginf(logits), -jnp.inf, capped)
    top = _class_index(logits) == lax.argmax(logits, logits.ndim - 1, jnp.int32)[..., None]
    peak = jnp.where(top, logits, 0).sum(-1, keepdims=True)
    below = jnp.where(top & jnp.isfinite(peak), 0, peak - logits)
    log_sum = jnp.log1p(jnp.where(top, 0 * below, jnp.exp(-below)).sum(-1, keepdims=True))
    return log_sum + below, jnp.where(jnp.isneginf(peak), peak, peak + log_sum)[..., 0]


def _class_index(logits: jax.Array) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
