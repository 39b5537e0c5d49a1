"""The public losses: of logits, of a model's last layer, and of unaligned sequences."""

from jaxops._src.losses.api.ctc import ctc_greedy_decode, ctc_loss
from jaxops._src.losses.api.linear import (
    linear_kl_divergence,
    linear_log_probs,
    linear_softmax_cross_entropy,
)
from jaxops._src.losses.api.softmax import softmax_cross_entropy, spatial_softmax_with_loss

__all__ = [
    "ctc_greedy_decode",
    "ctc_loss",
    "linear_kl_divergence",
    "linear_log_probs",
    "linear_softmax_cross_entropy",
    "softmax_cross_entropy",
    "spatial_softmax_with_loss",
]
