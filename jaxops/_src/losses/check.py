"""The losses that `python -m jaxops --check` runs."""

import functools

import numpy as np

from jaxops._src.losses.api import softmax_cross_entropy
from jaxops._src.selfcheck import Check, random


def checks() -> list[Check]:
    """A small call of each kernel."""
    run = functools.partial(softmax_cross_entropy, labels=np.arange(12) * 83)
    return [Check("cross-entropy", ("native",), run, (random("float32", 12, 1003),))]
