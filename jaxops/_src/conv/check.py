"""The convolutions that `python -m jaxops --check` runs."""

import functools

from jaxops._src.conv.api import conv
from jaxops._src.selfcheck import Check, random


def checks() -> list[Check]:
    """A small call of each kernel."""
    run = functools.partial(conv, activation="tanh")
    arguments = random("float32", 2, 9, 10, 24), random("float32", 3, 3, 24, 20, scale=0.1)
    return [Check("convolution", ("native",), run, arguments)]
