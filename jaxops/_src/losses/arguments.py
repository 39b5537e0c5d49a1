"""Checking the arguments that the three losses share."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxops._src import checks
from jaxops._src.losses.spec import LossSpec
from jaxops._src.losses.weighting import Counting, Given


def check_logits(logits: Any, axis: Any) -> tuple[jax.Array, int]:
    """Returns the logits, and their class axis counted from the front."""
    logits, axis = checks.as_float_array("logits", logits), checks.as_int("axis", axis)
    if not -logits.ndim <= axis < logits.ndim:
        raise ValueError(
            f"axis is {axis}, but logits has shape {logits.shape}; axis must name its class axis"
        )
    return logits, axis % logits.ndim


def check_layer(x: Any, kernel: Any, bias: Any) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """Returns the linear loss's `x`, `kernel` and `bias`."""
    x, kernel = checks.as_float_array("x", x), checks.as_float_array("kernel", kernel)
    if x.ndim < 1 or kernel.ndim != 2 or kernel.shape[0] != x.shape[-1]:
        transposed = kernel.ndim == 2 and kernel.shape[1:] == x.shape[-1:]
        raise ValueError(
            f"x must be [..., D] and kernel [D, V], got {x.shape} and {kernel.shape}"
            + ("; pass kernel.T" if transposed else "")
        )
    bias = None if bias is None else checks.as_float_array("bias", bias)
    return x, kernel, _check_real("bias", bias, kernel.shape[1:], "one per class")


def check_memory_limit(limit: Any) -> int | None:
    """Returns a number of bytes, which may have been written as `2e9`."""
    return None if limit is None else int(checks.as_float("memory_limit", limit))


def check_spec(
    axis: int, label_smoothing: Any, z_loss: Any, soft_cap: Any, reduction: Any, return_aux: Any
) -> LossSpec:
    """The description of a call, from its static options."""
    checks.check_choice("reduction", reduction, ("mean", "sum", "none"))
    if soft_cap is not None and (soft_cap := checks.as_float("soft_cap", soft_cap)) <= 0:
        raise ValueError(f"soft_cap must be positive, or None for no cap; got {soft_cap}")
    return LossSpec(
        axis,
        checks.as_float("label_smoothing", label_smoothing, 0, 1),
        checks.as_float("z_loss", z_loss, 0),
        soft_cap,
        summed=reduction != "none",
        aux=checks.as_bool("return_aux", return_aux),
    )


def check_targets(
    shape: tuple[int, ...], axis: int, given: Any, ignore_index: Any, reduction: str, soft: bool
) -> tuple[Counting, Given]:
    """Checks a `Given` against logits of this shape. `soft` allows probability labels."""
    classes, positions = shape[axis], shape[:axis] + shape[axis + 1 :]
    if classes == 0:
        raise ValueError(f"there must be at least one class, but the logits have shape {shape}")
    if isinstance(ignore_index, str):
        checks.check_choice("ignore_index (if not an integer)", ignore_index, ["out_of_range"])
    elif ignore_index is not None:
        ignore_index = checks.as_int("ignore_index", ignore_index)
    labels = _check_labels(given.labels, shape, positions, soft)
    if labels.shape == shape and ignore_index is not None:
        raise ValueError(
            "ignore_index needs integer labels; with probabilities, pass a mask as weights"
        )
    if given.denominator is not None and reduction != "mean":
        raise ValueError(f"denominator needs reduction='mean', got reduction={reduction!r}")
    return Counting(classes, ignore_index, reduction == "mean"), Given(
        labels,
        _check_weights(given.weights, positions),
        _check_real("class_weights", given.class_weights, (classes,), "one per class"),
        check_scalar("denominator", given.denominator),
    )


def check_scalar(name: str, value: Any) -> Any:
    """A scalar that may be traced, and must not be negative where that can be seen."""
    if isinstance(value, int | float) or (
        getattr(value, "shape", None) == () and not isinstance(value, jax.Array)
    ):
        value = checks.as_float(name, value + 0, 0)
    return _check_real(name, value, (), "a scalar")


def _check_labels(labels: Any, shape: Any, positions: Any, soft: bool) -> jax.Array:
    listed, labels = isinstance(labels, list | tuple), checks.as_index_array("labels", labels)
    integer = jnp.issubdtype(labels.dtype, jnp.integer)
    if labels.shape == positions:
        if not integer:
            raise TypeError(
                f"labels of shape {positions} are class indices and must be integers, got "
                f"{labels.dtype}; convert them with labels.astype(jnp.int32)"
            )
        return labels
    if labels.shape == shape and soft:
        return checks.as_float_array(
            "labels", labels.astype(float) if listed or labels.dtype == bool else labels
        )
    probabilities = f", or probabilities of shape {shape}" if soft else ""
    fix = "check the class axis"
    if labels.shape == shape:
        fix = "for one-hot labels, pass their argmax"
    elif tuple(size for size in labels.shape if size != 1) == positions:
        fix = "squeeze out its axis of size 1"
    raise ValueError(
        f"labels must be integers of shape {positions}{probabilities}; got {labels.dtype} of "
        f"shape {labels.shape}; {fix}"
    )


def _check_weights(weights: Any, positions: tuple[int, ...]) -> jax.Array | None:
    """One weight per position. Axes of size 1 broadcast; missing axes would be ambiguous."""
    shape = positions
    if weights is not None:
        weights = checks.as_array("weights", weights)
        sizes = zip(weights.shape, positions, strict=False)
        if weights.ndim in (0, len(positions)) and all(got in (1, size) for got, size in sizes):
            shape = weights.shape
    return _check_real("weights", weights, shape, "one per position; see also class_weights")


def _check_real(name: str, value: Any, shape: tuple[int, ...], meaning: str) -> jax.Array | None:
    if value is None:
        return None
    array = checks.as_array(name, value)
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"{name} must be real, got {array.dtype}")
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape} ({meaning}), got {array.shape}")
    return array
