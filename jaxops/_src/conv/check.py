"""The convolutions that `python -m jaxops --check` runs."""

import functools
from collections.abc import Callable

import numpy as np

from jaxops._src.conv.api import conv
from jaxops._src.selfcheck import Check, random


def checks() -> list[Check]:
    """A small call of each kernel, and of each way in which the depthwise one is tiled."""
    dense = random("float32", 2, 9, 10, 24), random("float32", 3, 3, 24, 20, scale=0.1)
    rows = {"lengths": np.array([45, 0, 19]), "resets": np.arange(135).reshape(3, 45) % 11 == 0}
    causal = functools.partial(conv, padding="CAUSAL", activation="silu", **rows)
    same = functools.partial(conv, activation="tanh")
    return [
        Check("convolution", ("native",), same, dense),
        _depthwise("4 taps, packed", causal, "bfloat16", (3, 45, 72), (4,)),
        _depthwise("31 taps", conv, "float16", (2, 70, 33), (31,)),
        _depthwise("3 x 3", same, "bfloat16", (2, 9, 11, 24), (3, 3)),
        _depthwise(
            "5 x 5, stride 2", functools.partial(conv, stride=2), "float32", (2, 13, 12, 10), (5, 5)
        ),
    ]


def _depthwise(
    name: str, run: Callable[..., object], dtype: str, x: tuple[int, ...], window: tuple[int, ...]
) -> Check:
    channels = x[-1]
    arguments = (
        random(dtype, *x),
        random(dtype, *window, 1, channels, scale=0.3),
        random(dtype, channels),
    )
    backends = ("cuda", "native") if dtype == "float32" else ("cuda",)
    return Check(f"depthwise, {name}", backends, functools.partial(run, groups=channels), arguments)
