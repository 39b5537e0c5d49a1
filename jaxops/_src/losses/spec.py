"""What a loss's implementations are told. V is the number of classes."""

import dataclasses
from typing import NamedTuple

import jax
from jax import lax


@dataclasses.dataclass(frozen=True)
class LossSpec:
    """The static part of a call. The outputs are `(loss,)`, and with `aux` also the log-sum-exp.

    The linear loss then adds the predictions, which nothing else could compute from its inputs.
    """

    axis: int
    label_smoothing: float
    z_loss: float
    soft_cap: float | None
    summed: bool  # one loss, rather than one per position
    aux: bool
    precision: lax.Precision | None = None
    memory_limit: int | None = None
    shards: tuple[int, int] | None = None  # of the tokens and of the classes, where types tell


class Targets(NamedTuple):
    """Labels with their weights, which already hold the mask and a mean's divisor.

    A position's loss is `label_weight * ((1 - smoothing) * -log p[label] + z_loss * lse**2)`
    plus `weight * sum(q * -log p)`, where `q` is the part of the target that is spread over
    the classes: the smoothing, and any probability labels.
    """

    labels: jax.Array  # int32 in [0, V) per position, or probabilities shaped like the logits
    weight: jax.Array  # per position; 0 where it does not count, NaN where its label is bad
    label_weight: jax.Array  # `weight` times the class weight of an integer label
    class_weights: jax.Array | None  # [V]; only where `q` needs them

    @property
    def soft(self) -> bool:
        """Whether the labels are probabilities."""
        return self.labels.ndim > self.weight.ndim


class LogitsArgs(NamedTuple):
    """The arrays of the plain loss."""

    logits: jax.Array
    targets: Targets


class LinearArgs(NamedTuple):
    """The arrays of the linear loss, with the positions flattened to N."""

    x: jax.Array  # [N, D]
    kernel: jax.Array  # [D, V]
    bias: jax.Array | None  # [V]
    targets: Targets
