"""Flax's conventions for `rngs`, `dtype` and `param_dtype`."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxops._src import checks


def check_rngs(rngs: Any) -> nnx.Rngs:
    if not isinstance(rngs, nnx.Rngs):
        raise TypeError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0); got {type(rngs).__name__}")
    return rngs


def float_dtype(name: str, dtype: DTypeLike) -> DTypeLike:
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"{name} must be a floating dtype such as jnp.float32, got {dtype}")
    return dtype


def cast(dtype: DTypeLike | None, tree: Any) -> Any:
    return tree if dtype is None else jax.tree.map(lambda array: array.astype(dtype), tree)


def in_dtype(dtype: DTypeLike | None, x: ArrayLike, params: Any) -> tuple[jax.Array, Any]:
    """Flax's promotion. Without a `dtype`, the functions promote mixed floats themselves."""
    x, params = checks.as_array("x", x), cast(dtype, params)
    if jnp.isdtype(x.dtype, ("bool", "integral")):
        x = x.astype(jax.tree.leaves(params)[0].dtype)
    return cast(dtype, checks.as_float_array("x", x)), params
