"""The parameter tree of a recurrent network: its shapes, its initialisation and its check."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxops._src import checks
from jaxops._src.rnn.config import GATES, RnnConfig, check_config

Weights = dict[str, jax.Array]
Params = dict[str, dict[str, Weights]]


def weight_shapes(config: RnnConfig, layer: int) -> dict[str, tuple[int, ...]]:
    """The arrays of one direction of a layer. Users store these names and layouts."""
    width = GATES[config.cell] * config.hidden_size
    shapes: dict[str, tuple[int, ...]] = {}
    if layer > 0 or not config.skip_input:
        shapes["input_kernel"] = (config.output_size if layer else config.input_size, width)
    shapes["recurrent_kernel"] = (config.state_size, width)
    if config.bias in ("double", "input"):
        shapes["input_bias"] = (width,)
    if config.bias in ("double", "recurrent"):
        shapes["recurrent_bias"] = (width,)
    if config.proj_size:
        shapes["projection"] = (config.hidden_size, config.proj_size)
    if config.peephole:
        shapes["peephole"] = (3, config.hidden_size)
    return shapes


def param_shapes(config: RnnConfig) -> dict[str, dict[str, dict[str, tuple[int, ...]]]]:
    """The whole parameter tree, with a shape in place of each array."""
    return {
        f"layer_{layer}": {name: weight_shapes(config, layer) for name in config.directions}
        for layer in range(config.num_layers)
    }


def init_rnn(key: jax.Array, config: RnnConfig, dtype: DTypeLike = jnp.float32) -> Params:
    """Draws the parameters of a recurrent network.

    Kernels and peepholes are uniform in `[-1/sqrt(H), 1/sqrt(H)]`, as in PyTorch. Biases are 0,
    except that an LSTM's forget gate starts at 1, as in Keras, so that it remembers at first.

    Args:
        key: A `jax.random` key.
        config: The architecture.
        dtype: The floating dtype of the parameters.

    Returns:
        Nested dicts, `params["layer_0"]["forward" or "reverse"][name]`. With G gates, in the
        order i f g o (LSTM) or r z n (GRU), and P = `config.state_size`, the names are
        `input_kernel` `[in, G*H]`, `recurrent_kernel` `[P, G*H]`, `input_bias` and
        `recurrent_bias` `[G*H]`, `projection` `[H, P]` and `peephole` `[3, H]` (i f o), each
        present only where the config uses it.

    Example:
        >>> params = jaxops.init_rnn(jax.random.key(0), jaxops.RnnConfig("gru", 8, 16))
        >>> params["layer_0"]["forward"]["input_kernel"].shape
        (8, 48)
    """
    check_config(config)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a floating dtype such as jnp.float32, got {dtype}")
    hidden = config.hidden_size
    forget_bias = "recurrent_bias" if config.bias == "recurrent" else "input_bias"

    def draw(key: jax.Array, name: str, shape: tuple[int, ...]) -> jax.Array:
        if not name.endswith("bias"):
            wide = checks.accumulator_dtype(dtype)
            return jax.random.uniform(key, shape, wide, -(hidden**-0.5), hidden**-0.5).astype(dtype)
        if config.cell == "lstm" and name == forget_bias:
            return jnp.repeat(jnp.array([0, 1, 0, 0], dtype), hidden)
        return jnp.zeros(shape, dtype)

    shapes, tree = jax.tree.flatten_with_path(
        param_shapes(config), is_leaf=lambda node: isinstance(node, tuple)
    )
    keys = jax.random.split(key, len(shapes))
    return jax.tree.unflatten(
        tree,
        [draw(key, path[-1].key, shape) for key, (path, shape) in zip(keys, shapes, strict=True)],
    )


def check_params(config: RnnConfig, params: Any) -> Params:
    """Returns `params` as plain dicts of JAX arrays, or raises with the first misfit."""
    check_config(config)
    return _check_node("params", params, param_shapes(config))


def _check_node(path: str, node: Any, expected: Any) -> Any:
    fix = "params must come from init_rnn or jaxops.interop with this same config"
    if isinstance(expected, tuple):
        array = checks.as_float_array(path, node)
        if array.shape != expected:
            raise ValueError(f"{path} must have shape {expected}, got {array.shape}; {fix}")
        return array
    if not isinstance(node, Mapping):
        raise TypeError(
            f"{path} must be a dict with keys {list(expected)}, got {type(node).__name__}; {fix}"
        )
    if set(node) != set(expected):
        raise ValueError(f"{path} must have keys {list(expected)}, got {list(node)}; {fix}")
    return {key: _check_node(f"{path}[{key!r}]", node[key], expected[key]) for key in expected}
