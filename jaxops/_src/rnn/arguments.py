"""Checking the arguments of a recurrent network, once, against its descriptors."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxops._src import checks
from jaxops._src.backend import choice
from jaxops._src.rnn import op
from jaxops._src.rnn.config import RnnConfig
from jaxops._src.rnn.descriptors import RnnSequenceDescriptors
from jaxops._src.rnn.params import Params, check_params
from jaxops._src.rnn.spec import LayerSpec


class RnnState(NamedTuple):
    """The state of a recurrent network, with index `layer * directions + direction`.

    Attributes:
        h: `[layers * directions, B, config.state_size]`.
        c: `[layers * directions, B, hidden_size]` for an LSTM, otherwise None.

    Example:
        >>> jaxops.RnnState(h=jnp.zeros((1, 4, 16))).c is None
        True
    """

    h: jax.Array
    c: jax.Array | None = None


jax.export.register_namedtuple_serialization(RnnState, serialized_name="jaxops.RnnState")


class Inputs(NamedTuple):
    """The checked arrays of a call."""

    params: Params
    x: jax.Array
    state: RnnState | None
    lengths: jax.Array | None
    resets: jax.Array | None
    dropout_key: jax.Array | None


def check_call(
    config: RnnConfig, given: Inputs, time_major: Any, precision: Any, implementation: Any
) -> tuple[LayerSpec, Inputs]:
    """Returns the description of a call and its arrays, or raises."""
    params = check_params(config, given.params)
    choice.check_name(op.LAYER, implementation)
    spec = LayerSpec(
        config, checks.as_bool("time_major", time_major), checks.as_precision(precision)
    )
    x = checks.as_float_array("x", given.x)
    if x.ndim != 3 or x.shape[2] != config.input_size:
        lead = "T, B" if time_major else "B, T"
        fix = "; add the missing batch or time axis, of size 1" if x.ndim == 2 else ""
        raise ValueError(
            f"x must have shape [{lead}, {config.input_size}] (config.input_size), "
            f"got {x.shape}{fix}"
        )
    state = check_state("state", given.state, describe(spec, x))

    lengths = resets = None
    if given.lengths is not None:
        lengths = checks.as_index_array("lengths", given.lengths)
        if not jnp.issubdtype(lengths.dtype, jnp.integer):
            raise TypeError(
                f"lengths must be integers, got {lengths.dtype}; for a mask, pass its sum over time"
            )
        check_shape("lengths", lengths, (x.shape[spec.order.batch_axis],), "[B]")
    if given.resets is not None:
        resets = checks.as_array("resets", given.resets)
        if resets.dtype != bool and resets.size:
            raise TypeError(f"resets must be boolean, got {resets.dtype}; pass resets != 0")
        check_shape("resets", resets, x.shape[:2], "the first two axes of x")
    key = given.dropout_key
    if key is not None and not _is_key(key):
        raise TypeError(f"dropout_key must be one key from jax.random.key, got {key!r}")
    return spec, Inputs(params, x, state, lengths, resets, key)


def describe(spec: LayerSpec, x: jax.Array) -> RnnSequenceDescriptors:
    """The descriptors of a call on `x`."""
    return RnnSequenceDescriptors.create(
        spec.config, *spec.order.steps_and_rows(x), dtype=x.dtype, time_major=spec.time_major
    )


def check_state(name: str, state: Any, descriptors: RnnSequenceDescriptors) -> RnnState | None:
    """Accepts an `RnnState`, a pair `(h, c)`, or a bare `h` for a cell without `c`."""
    if state is None:
        return None
    is_pair = isinstance(state, tuple) or (
        isinstance(state, list) and len(state) == 2 and getattr(state[0], "ndim", 0) == 3
    )
    if is_pair and len(state) not in (1, 2):
        raise ValueError(f"{name} must be RnnState(h, c), got a tuple of {len(state)}")
    h, c = (*state, None)[:2] if is_pair else (state, None)
    layout = "[layers * directions, B, size]"
    h = checks.as_float_array(f"{name}.h", h)
    check_shape(f"{name}.h", h, descriptors.hx_desc.shape, layout)
    if descriptors.cx_desc is None:
        if c is not None:
            raise ValueError(f"{name}.c must be None: only an LSTM has a cell state")
        return RnnState(h)
    if c is None:
        raise ValueError(
            f"{name}.c is missing: an LSTM needs RnnState(h, c), with c of shape "
            f"{descriptors.cx_desc.shape}"
        )
    c = checks.as_float_array(f"{name}.c", c)
    check_shape(f"{name}.c", c, descriptors.cx_desc.shape, layout)
    return RnnState(h, c)


def check_shape(name: str, array: jax.Array, expected: tuple[int, ...], layout: str) -> None:
    """Raises unless `array` has the expected shape."""
    if array.shape != expected:
        raise ValueError(
            f"{name} must have shape {expected} ({layout}), got {array.shape}; "
            "check the config and time_major"
        )


def _is_key(key: Any) -> bool:
    if not hasattr(key, "dtype"):
        return False
    if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        return key.shape == ()
    return key.dtype == jnp.uint32 and key.ndim == 1
