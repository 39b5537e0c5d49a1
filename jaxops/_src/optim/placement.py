"""Moving optimizer state to a device or a sharding."""

from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxops._src.optim.paths import Path, PyTree, covering, leaves_by_path, map_by_path, show


def place(name: str, tree: PyTree, target: Any) -> PyTree:
    """Moves a tree shaped like the parameters to one target, or to a pytree of them."""
    targets = _targets(target)

    def put(path: Path, leaf: jax.Array) -> jax.Array:
        found = covering(targets, path)
        if found is None:
            raise ValueError(
                f"no device or sharding was given for {show(name, path)}; a pytree of them must "
                "have the structure of the parameters, or of a prefix of them"
            )
        where = targets[found] if leaf.ndim else _replicated(targets[found])
        try:
            if isinstance(where, NamedSharding):
                where.check_compatible_aval(leaf.shape)  # device_put may only assert
            return jax.device_put(leaf, where)
        except ValueError as error:
            raise ValueError(
                f"{show(name, path)}, of shape {leaf.shape}, does not fit {where}; pass a pytree "
                "with a sharding for each parameter, such as "
                "jax.tree.map(lambda p: p.sharding, params)"
            ) from error

    return map_by_path(put, tree)


def place_count(count: PyTree, target: Any) -> PyTree:
    """Puts the step count, which belongs to no parameter, on every device of the target."""
    targets = list(_targets(target).values())
    if len({frozenset(getattr(where, "device_set", {where})) for where in targets}) == 1:
        return jax.device_put(count, _replicated(targets[0]))
    # The parameters are on different devices: an uncommitted count can meet any of them.
    return jax.device_put(jax.device_get(count))


def _targets(target: Any) -> dict[Path, Any]:
    targets = leaves_by_path(target)
    wrong = [where for where in targets.values() if not isinstance(where, jax.Device | Sharding)]
    if wrong or target is None:
        raise TypeError(
            "expected a jax.Device, a jax.sharding.Sharding or a pytree of them, such as "
            f"jax.devices('cpu')[0]; got {type(wrong[0] if wrong else target).__name__}"
        )
    return targets


def _replicated(where: Any) -> Any:
    return where.update(spec=PartitionSpec()) if isinstance(where, NamedSharding) else where
