"""The losses that `python -m jaxops --check` runs."""

from functools import partial

import jax
import numpy as np

from jaxops._src.losses.api.ctc import ctc_loss
from jaxops._src.losses.api.linear import (
    linear_kl_divergence,
    linear_log_probs,
    linear_softmax_cross_entropy,
)
from jaxops._src.losses.api.softmax import softmax_cross_entropy
from jaxops._src.selfcheck import Check, random

_BOTH, _CUDA = ("native", "cuda"), ("cuda",)


def checks() -> list[Check]:
    """A small call of each kernel, in each way that it shares its work among threads."""
    labels = np.arange(12) * 83
    loss = partial(softmax_cross_entropy, labels=labels)
    full = partial(loss, label_smoothing=0.1, z_loss=0.01, soft_cap=5.0, ignore_index=0)
    pixels = partial(softmax_cross_entropy, labels=np.arange(90).reshape(2, 45), axis=1)
    linear = partial(linear_softmax_cross_entropy, labels=labels, transposed=True, ignore_index=0)
    log_probs = partial(
        linear_log_probs, labels=labels, transposed=True, temperature=0.8, return_entropy=True
    )
    ctc = partial(
        ctc_loss,
        labels=1 + np.arange(120).reshape(3, 40) ** 2 % 7,
        lengths=np.array([99, 60, 7]),
        label_lengths=np.array([40, 9, 0]),
    )

    def layer(dtype: str) -> tuple[np.ndarray, np.ndarray]:
        return random(dtype, 12, 16), random(dtype, 1003, 16, scale=0.3)

    def distil(x: jax.Array, table: jax.Array, implementation: str) -> jax.Array:
        return linear_kl_divergence(
            x, table, x[::-1], table, beta=0.5, transposed=True, implementation=implementation
        )

    return [
        Check("cross-entropy", _BOTH, loss, (random("float32", 12, 1003),)),
        Check("cross-entropy, long rows", _CUDA, loss, (random("bfloat16", 12, 32000),)),
        Check("cross-entropy, every option", _CUDA, full, (random("float16", 12, 50257),)),
        Check("cross-entropy per pixel", _BOTH, pixels, (random("float32", 2, 150, 45),)),
        Check("linear cross-entropy", _CUDA, linear, layer("bfloat16")),
        Check("log-probabilities", _BOTH, log_probs, layer("float32")),
        Check("divergence", _BOTH, distil, layer("float32")),
        Check("CTC", _BOTH, ctc, (random("float32", 3, 99, 8),)),
    ]
