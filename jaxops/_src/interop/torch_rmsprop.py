"""RMSProp state from PyTorch."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NotRequired, TypedDict

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src.interop.arrays import from_tensor, is_tensor
from jaxops._src.optim import slots
from jaxops._src.optim.paths import Path, PyTree, leaves_by_path, map_by_path, show
from jaxops._src.optim.state import RmsPropMomentumState, RmsPropState

Arrays = dict[str, np.ndarray]


class _Group(TypedDict):
    """What we read of an entry of PyTorch's `param_groups`, once `_layout` has read its options."""

    params: list[int]  # the keys of their state
    param_names: NotRequired[list[str]]


def rmsprop_state_from_torch(
    state_dict: Mapping[str, Any],
    params: object,
    *,
    names: Iterable[str] | None = None,
    convert: Callable[[Arrays], object] | None = None,
) -> RmsPropState:
    """Converts the state of a `torch.optim.RMSprop`, so that its run can go on in JAX.

    PyTorch numbers its parameters, while JAX sorts dict keys, so they are matched by name:
    `"fc.weight"` is `params["fc.weight"]` or `params["fc"]["weight"]`. Only a flat list or tuple
    of arrays is matched by position, if `names` and `convert` are not given. The centered
    variance is `square_avg - grad_avg^2`, or 0 where PyTorch has rounded that below 0.

    Args:
        state_dict: `optimizer.state_dict()`. Its tensors may be anything array-like.
        params: The JAX parameters. The state takes their structure and shardings.
        names: The name of each parameter, in the order that the optimizer was given them. An
            optimizer built from `model.named_parameters()` has them in its `state_dict`.
        convert: For parameters that were renamed, transposed or split on the way to JAX: the
            function that did it, from a dict of NumPy arrays by name to a pytree like `params`.
            It may only move elements. Its dict lacks any parameter that never had a gradient.

    Returns:
        The state for `rmsprop_like("torch", ...)` with PyTorch's hyperparameters. It is zero for
        a parameter that never had a gradient, and its count is the largest of PyTorch's.

    Raises:
        ValueError: The names or shapes do not match, or the state is not RMSprop's.

    Example:
        >>> from jaxops import interop
        >>> state_dict = {
        ...     "state": {0: {"step": 7, "square_avg": [0.5]}, 1: {"step": 7, "square_avg": [4.0]}},
        ...     "param_groups": [{"params": [0, 1], "momentum": 0, "centered": False}],
        ... }
        >>> params = {"w": jnp.ones(1), "b": jnp.zeros(1)}
        >>> state = interop.rmsprop_state_from_torch(state_dict, params, names=["w", "b"])
        >>> print(state.count, state.square_avg["w"], state.square_avg["b"])
        7 [0.5] [4.]
    """
    centered, has_momentum = _layout(state_dict)
    groups: list[_Group] = state_dict["param_groups"]
    numbers = [number for group in groups for number in group["params"]]
    params = map_by_path(lambda path, leaf: slots.as_trainable("params", path, leaf), params)
    leaves = leaves_by_path(params)

    is_flat = isinstance(params, jax.Array) or (
        isinstance(params, list | tuple)
        and type(params) in (list, tuple)  # a named tuple has names to match
        and all(isinstance(leaf, jax.Array) for leaf in params)
    )
    if is_flat and names is None and convert is None:
        names = map(".".join, leaves)
    names = _checked_names(groups, names, len(numbers))
    if convert is None:
        _check_same_names(names, leaves)
    states = {
        name: {key: _to_numpy(value) for key, value in state_dict["state"][number].items()}
        for name, number in zip(names, numbers, strict=True)
        if state_dict["state"].get(number)
    }

    def gather(key: str) -> PyTree:
        arrays = {name: _slot(name, state, key, centered) for name, state in states.items()}
        found = _by_path(arrays, leaves, convert, complete=len(states) == len(names))
        return map_by_path(lambda path, param: _like(path, found.get(path), param), params)

    return RmsPropState(
        count=jnp.int32(max((int(state.get("step", 0)) for state in states.values()), default=0)),
        square_avg=gather("square_avg"),
        grad_avg=gather("grad_avg") if centered else None,
        momentum=RmsPropMomentumState(gather("momentum_buffer")) if has_momentum else None,
    )


def _layout(state_dict: object) -> tuple[bool, bool]:
    """Whether the optimizer is centered, and whether it has momentum."""
    if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= state_dict.keys():
        raise ValueError(
            "state_dict must have 'state' and 'param_groups'; pass optimizer.state_dict()"
        )
    groups = state_dict["param_groups"]
    if not groups or not all({"centered", "momentum"} <= group.keys() for group in groups):
        raise ValueError("state_dict is not from an RMSprop: it has no 'centered' or 'momentum'")
    layouts = {(bool(group["centered"]), bool(group["momentum"] > 0)) for group in groups}
    if len(layouts) > 1:
        raise ValueError(
            "the param_groups of state_dict differ in centered, or in whether they have momentum; "
            "convert each alone, as {**state_dict, 'param_groups': [group]}"
        )
    return layouts.pop()


def _checked_names(groups: list[_Group], given: Iterable[str] | None, count: int) -> list[str]:
    saved = [name for group in groups for name in group.get("param_names", ())]
    if given is None and not saved:
        raise ValueError(
            "state_dict does not name its parameters, and their order in a pytree need not be "
            "PyTorch's; pass names=[name for name, _ in model.named_parameters()]"
        )
    names = saved if given is None else list(given)
    if len(names) != count or len(set(names)) != count:
        raise ValueError(
            f"state_dict has {count} parameters, so names (or a list of params) must have {count} "
            f"different entries; got {names}"
        )
    if names != saved and set(names) == set(saved) and not all(map(str.isdigit, names)):
        raise ValueError(f"names is in another order than the optimizer's own, {saved}; omit it")
    return names


def _check_same_names(names: list[str], leaves: Mapping[Path, jax.Array]) -> None:
    ours = [".".join(path) for path in leaves]
    if sorted(ours) != sorted(names):
        raise ValueError(
            f"the names do not match: only PyTorch has {sorted(set(names) - set(ours))}, and only "
            f"params has {sorted(set(ours) - set(names))}; pass the function that ported the "
            "weights as convert"
        )


def _slot(name: str, state: Arrays, key: str, centered: bool) -> np.ndarray:
    is_variance = centered and key == "square_avg"
    for needed in (key, "grad_avg") if is_variance else (key,):
        if needed not in state:
            raise ValueError(f"state_dict has no {needed!r} for the parameter {name!r}")
    return _variance(state[key], state["grad_avg"]) if is_variance else state[key]


def _variance(square_avg: np.ndarray, mean: np.ndarray) -> np.ndarray:
    variance: np.ndarray
    if np.iscomplexobj(mean):  # PyTorch averages the real and imaginary parts separately
        real, imag = _variance(square_avg.real, mean.real), _variance(square_avg.imag, mean.imag)
        variance = real + 1j * imag
    else:
        variance = np.maximum(square_avg.astype(np.float64) - mean.astype(np.float64) ** 2, 0)
    return variance


def _by_path(
    arrays: Arrays,
    leaves: Mapping[Path, jax.Array],
    convert: Callable[[Arrays], object] | None,
    complete: bool,
) -> Mapping[Path, object]:
    """Puts PyTorch's arrays under the paths of `params`. If `complete`, none may be missing."""
    if convert is None or not arrays:
        return {path: arrays[".".join(path)] for path in leaves if ".".join(path) in arrays}
    try:
        found = leaves_by_path(convert(dict(arrays)))
    except KeyError as error:
        raise ValueError(
            f"convert asked for {error}, but there is state for {list(arrays)}"
        ) from error
    if extra := found.keys() - leaves.keys():
        raise ValueError(f"convert gave {show('params', min(extra))}, which params does not have")
    if complete and (missing := leaves.keys() - found.keys()):
        raise ValueError(f"convert gave nothing for {show('params', min(missing))}")
    before, after = (sum(map(np.size, tree.values())) for tree in (arrays, found))
    if before != after:
        raise ValueError(f"convert must only move elements, but turned {before} into {after}")
    return found


def _like(path: Path, value: object, param: jax.Array) -> jax.Array:
    """The state of one parameter, on its devices. It is zero if PyTorch had none."""
    if value is None:
        return slots.new_average(param, None)
    value = np.asarray(value)
    if value.shape != param.shape or np.iscomplexobj(value) != jnp.iscomplexobj(param):
        raise ValueError(
            f"{show('params', path)} is {param.dtype}{list(param.shape)}, but its PyTorch state is "
            f"{value.dtype}{list(value.shape)}; check names, or pass the function that ported the "
            "weights as convert"
        )
    value = value.astype(slots.average_dtype(param.dtype))  # a copy: PyTorch updates in place
    placed: jax.Array = jax.device_put(value, param.sharding if param.committed else None)
    return placed


def _to_numpy(value: object) -> np.ndarray:
    return from_tensor(value) if is_tensor(value) else np.asarray(value)
