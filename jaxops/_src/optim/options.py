"""The checked description of one RMSProp optimizer."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxops._src import checks
from jaxops._src.optim import hyperparameters
from jaxops._src.optim.hyperparameters import Scalar, as_scalar

Schedule = Callable[[jax.Array], jax.typing.ArrayLike]


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `rmsprop`, and the one difference between frameworks that they lack."""

    learning_rate: Scalar | Schedule
    decay: Scalar
    momentum: Scalar
    eps: Scalar
    centered: bool
    weight_decay: Scalar
    decoupled_weight_decay: bool
    weight_decay_mask: Any
    eps_in_sqrt: bool
    initial_scale: Scalar
    lr_in_momentum: bool
    nesterov: bool
    state_dtype: np.dtype | None
    complex_as_pairs: bool = False  # PyTorch averages real and imaginary parts separately


def checked_options(learning_rate: Any, *, weight_decay_mask: Any, **given: Any) -> Options:
    """Checks every keyword argument of `rmsprop`."""
    hyperparameters.warn_if_rounded(given["decay"])
    if not callable(learning_rate):
        learning_rate = as_scalar("learning_rate", learning_rate)
    if isinstance(weight_decay_mask, bool | np.bool_ | jax.Array):
        raise TypeError(
            "weight_decay_mask must be a pytree of booleans or a function that gives one, got a "
            "single value. optax.inject_hyperparams takes a function for a schedule: pass it "
            "static_args='weight_decay_mask'"
        )
    numbers = ("eps", "weight_decay", "initial_scale")
    flags = ("centered", "decoupled_weight_decay", "eps_in_sqrt", "lr_in_momentum", "nesterov")
    checked: dict[str, Any] = {
        **{name: as_scalar(name, given[name], below=1) for name in ("decay", "momentum")},
        **{name: as_scalar(name, given[name]) for name in numbers},
        **{name: checks.as_bool(name, given[name]) for name in flags},
    }
    return Options(
        learning_rate=learning_rate,
        weight_decay_mask=weight_decay_mask,
        state_dtype=hyperparameters.as_state_dtype(given["state_dtype"]),
        **checked,
    )
