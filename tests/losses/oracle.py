"""Cross-entropy in float64 NumPy, and strategies for its options."""

import hypothesis.strategies as st
import numpy as np


def cross_entropy(
    logits,
    labels,
    axis=-1,
    weights=1.0,
    class_weights=None,
    ignore_index=None,
    label_smoothing=0.0,
    z_loss=0.0,
    soft_cap=None,
    reduction="mean",
    denominator=None,
):
    """The loss, and `(total_weight, logsumexp, predictions)`."""
    z = np.moveaxis(np.asarray(logits, np.float64), axis, -1)
    predictions, classes = z.argmax(-1), z.shape[-1]
    if soft_cap:
        z = soft_cap * np.tanh(z / soft_cap)
    lse = np.logaddexp.reduce(z, -1)
    class_weights = np.ones(classes) if class_weights is None else np.float64(class_weights)
    weights = share = np.ones(lse.shape) * weights
    if labels.ndim == z.ndim:
        target = np.moveaxis(np.float64(labels), axis, -1)
    else:
        target = labels[..., None] == np.arange(classes)
        ignored = ~target.any(-1) if ignore_index == "out_of_range" else labels == ignore_index
        weights = weights * ~ignored
        share = weights * (target @ class_weights)
    target = (1 - label_smoothing) * target + label_smoothing / classes
    loss = weights * ((target * (lse[..., None] - z)) @ class_weights) + share * z_loss * lse**2
    if reduction != "none":
        divisor = 1 if reduction == "sum" else denominator or share.sum()
        loss = loss.sum() / divisor if divisor else np.float64(0)
    return loss, (share.sum(), lse, predictions)


def draw_options(draw, rng, labels, classes):
    """Random options, and `labels` (integers, or None for probabilities) with some ignored."""
    options = {
        "label_smoothing": draw(st.sampled_from([0.0, 0.1, 1.0])),
        "z_loss": draw(st.sampled_from([0.0, 0.05])),
        "soft_cap": draw(st.sampled_from([None, 2.5])),
        "reduction": draw(st.sampled_from(["mean", "sum", "none"])),
    }
    if draw(st.booleans()):
        options["weights"] = np.float32(rng.random(labels.shape) * (rng.random(labels.shape) < 0.8))
    if draw(st.booleans()):
        options["class_weights"] = np.float32(rng.random(classes) + 0.1)
    if options["reduction"] == "mean" and draw(st.booleans()):
        options["denominator"] = 7
    options["ignore_index"] = ignore = draw(st.sampled_from([None, 0, -100, "out_of_range"]))
    if ignore is not None:
        marker = classes + 3 if ignore == "out_of_range" else ignore
        labels = np.where(rng.random(labels.shape) < 0.3, marker, labels)
    return options, labels
