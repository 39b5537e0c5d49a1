"""Small calls of the convolutions, for tests/cases.py."""

import jaxops
from tests.support import Case, normal


def _conv(function, groups):
    def run(weights, x, mask, implementation=None):
        side = x * mask[..., None].astype(x.dtype)
        options = {"groups": groups, "activation": "elu", "implementation": implementation}
        return function(x, *weights, side, **options)

    def make(rng, rows):
        weights = normal(rng, 3, 2, 4 // groups, 4, scale=0.3), normal(rng, 4)
        return Case(run, weights, normal(rng, rows, 5, 3, 4), rng.integers(0, 2, (rows, 5, 3)))

    return make


MAKERS = {
    "conv": _conv(jaxops.conv, 1),
    "conv-transpose": _conv(jaxops.conv_transpose, 4),
}
