"""One small call of each op, for the tests that every op must pass."""

import dataclasses
from collections.abc import Callable

import numpy as np

import jaxops
from tests.rnn.oracle import random_case
from tests.support import cast, normal


@dataclasses.dataclass(frozen=True)
class Case:
    """`run(weights, x, extra, implementation)`. `x`, `extra` and the result lead with the batch."""

    run: Callable
    weights: object
    x: np.ndarray
    extra: np.ndarray  # integers

    def as_dtype(self, dtype):
        return dataclasses.replace(self, weights=cast(self.weights, dtype), x=cast(self.x, dtype))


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


def _conv(function, groups):
    def run(weights, x, mask, implementation=None):
        side = x * mask[..., None].astype(x.dtype)
        options = {"groups": groups, "activation": "elu", "implementation": implementation}
        return function(x, *weights, side, **options)

    def make(rng, rows):
        weights = normal(rng, 3, 2, 4 // groups, 4, scale=0.3), normal(rng, 4)
        return Case(run, weights, normal(rng, rows, 5, 3, 4), rng.integers(0, 2, (rows, 5, 3)))

    return make


def _rnn(config):
    def run(params, x, lengths, implementation=None):
        y, state = jaxops.rnn(config, params, x, lengths=lengths, implementation=implementation)
        return y + state.h[-1][:, None, :1]

    def make(rng, rows):
        params, x, _ = random_case(rng, config, 4, rows)
        return Case(run, params, x, rng.integers(0, 5, rows))

    return make


_MAKERS = {
    "softmax": _softmax,
    "spatial": _spatial,
    "linear": _linear("mean"),
    "linear-tiled": _linear("none", memory_limit=64_000),
    "conv": _conv(jaxops.conv, 1),
    "conv-transpose": _conv(jaxops.conv_transpose, 4),
    "lstm": _rnn(jaxops.RnnConfig("lstm", 3, 4, bidirectional=True)),
    "gru": _rnn(jaxops.RnnConfig("gru", 3, 4)),
}
NAMES = list(_MAKERS)


def make(name, rows=4):
    return _MAKERS[name](np.random.default_rng(0), rows)
