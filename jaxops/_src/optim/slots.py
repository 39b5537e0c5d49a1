"""One parameter's slots, which are its arrays in the state: making them, and checking them."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src import checks
from jaxops._src.optim.formula import Slots
from jaxops._src.optim.hyperparameters import Scalar, is_off
from jaxops._src.optim.options import Options
from jaxops._src.optim.paths import Path, show


def as_trainable(tree_name: str, path: Path, leaf: object) -> jax.Array:
    """Converts one parameter or gradient, which must be floating point or complex."""
    name = show(tree_name, path)
    array = checks.as_array(name, leaf)
    if not jnp.issubdtype(array.dtype, jnp.inexact):
        raise TypeError(
            f"{name} must be floating point or complex, got {array.dtype}; convert it, or leave "
            "it out by making it None or with optax.masked"
        )
    return array


def average_dtype(param_dtype: np.dtype, state_dtype: np.dtype | None = None) -> np.dtype:
    """The dtype of `grad_avg` and `buf`. There is no complex bfloat16, so complex64 stands in."""
    real = _real_dtype(param_dtype, state_dtype)
    if jnp.issubdtype(param_dtype, jnp.complexfloating):
        return np.dtype(np.complex128 if real == np.float64 else np.complex64)
    return real


def new_average(param: jax.Array, state_dtype: np.dtype | None) -> jax.Array:
    """A zero `grad_avg` or `buf`."""
    return _full_like(param, 0.0, average_dtype(param.dtype, state_dtype))


def new_square_average(param: jax.Array, options: Options) -> jax.Array:
    """The first `square_avg`."""
    real = _real_dtype(param.dtype, options.state_dtype)
    value = _full_like(param.real, options.initial_scale, real)
    if options.complex_as_pairs and jnp.iscomplexobj(param):
        # The real and imaginary parts each have an average, and both start at this value.
        return value.astype(average_dtype(param.dtype, options.state_dtype)) * (1 + 1j)
    return value


def check_fit(
    options: Options, path: Path, grad: jax.Array, param: jax.Array | None, slots: Slots
) -> None:
    """Raises unless `slots` is what `init` makes, with these options, for this gradient."""
    name = show("updates", path)
    fix = "create it with the options of this optimizer"
    if options.centered != (slots.grad_avg is not None):
        has = "has no" if options.centered else "has a"
        raise ValueError(f"centered={options.centered}, but the state {has} grad_avg; {fix}")
    if is_off(options.momentum) != (slots.buf is None):
        on, has = ("on", "has no") if slots.buf is None else ("0", "has a")
        raise ValueError(f"momentum is {on}, but the state {has} momentum buffer; {fix}")
    wanted, dtype = options.state_dtype, slots.square_avg.dtype
    if wanted is not None and dtype not in (wanted, average_dtype(grad.dtype, wanted)):
        raise ValueError(
            f"state_dtype is {wanted}, but the state is {dtype}; convert it with "
            "optax.tree.cast_like(state, optimizer.init(params))"
        )
    for other in (*slots, param):
        if other is None:
            continue
        if other.shape != grad.shape:
            raise ValueError(
                f"{name} has shape {grad.shape}, but its parameter or state has {other.shape}"
            )
        may_be_real = other is slots.square_avg and not jnp.iscomplexobj(other)
        if jnp.iscomplexobj(other) != jnp.iscomplexobj(grad) and not may_be_real:
            raise TypeError(f"{name} is {grad.dtype}, but its parameter or state is {other.dtype}")


def _real_dtype(param_dtype: np.dtype, state_dtype: np.dtype | None) -> np.dtype:
    if state_dtype is None:
        return checks.accumulator_dtype(jnp.finfo(param_dtype).dtype)
    return state_dtype


def _full_like(param: jax.Array, value: Scalar, dtype: np.dtype) -> jax.Array:
    # Under jit, jnp.full_like does not depend on `param`, so its result lands on one device. A
    # select does, and takes its sharding; XLA then folds it away.
    return jnp.where(False, param.astype(dtype), jnp.asarray(value).astype(dtype))
