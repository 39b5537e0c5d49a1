"""Small calls of the losses, for tests/cases.py."""

import numpy as np

import jaxops
from tests.support import Case, normal


def _softmax(rng, rows):
    def run(scale, x, labels, implementation=None):
        options = {"reduction": "none", "ignore_index": 0, "label_smoothing": 0.1, "z_loss": 0.01}
        logits = x * scale[None]
        return jaxops.softmax_cross_entropy(
            logits, labels, implementation=implementation, **options
        )

    return Case(run, normal(rng, 7), normal(rng, rows, 7), rng.integers(0, 7, rows))


def _spatial(rng, rows):
    def run(class_weights, x, labels, implementation=None):
        probabilities, loss = jaxops.spatial_softmax_with_loss(
            x, labels, class_weights=class_weights, implementation=implementation
        )
        return probabilities * loss.astype(x.dtype)

    labels = rng.integers(-1, 3, (rows, 5, 2))
    return Case(run, np.float32([1, 2, 3]), normal(rng, rows, 3, 5, 2), labels)


def _linear(reduction, **options):
    def run(weights, x, labels, implementation=None):
        loss = jaxops.linear_softmax_cross_entropy(
            x,
            weights[0],
            labels,
            bias=weights[1],
            reduction=reduction,
            implementation=implementation,
            **options,
        )
        return x.sum(-1).astype(loss.dtype) * loss

    def make(rng, rows):
        weights, labels = (normal(rng, 3, 304), normal(rng, 304)), rng.integers(0, 304, (rows, 5))
        return Case(run, weights, normal(rng, rows, 5, 3), labels)

    return make


MAKERS = {
    "softmax": _softmax,
    "spatial": _spatial,
    "linear": _linear("mean"),
    "linear-tiled": _linear("none", memory_limit=64_000),
}
