"""Moving optimizer state to a device or a sharding."""

from typing import TypeAlias

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jaxlib.xla_client import Device

from jaxops._src.optim.paths import Path, PyTree, covering, leaves_by_path, map_by_path, show

Place: TypeAlias = Device | Sharding


def place(name: str, tree: object, target: object) -> PyTree:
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
            leaf = jax.device_put(leaf, where)
        except ValueError as error:
            raise ValueError(
                f"{show(name, path)}, of shape {leaf.shape}, does not fit {where}; pass a pytree "
                "with a sharding for each parameter, such as "
                "jax.tree.map(lambda p: p.sharding, params)"
            ) from error
        return leaf

    return map_by_path(put, tree)


def place_count(count: jax.Array, target: object) -> jax.Array:
    """Puts the step count, which belongs to no parameter, on every device of the target."""
    targets = list(_targets(target).values())
    if len({frozenset(getattr(where, "device_set", {where})) for where in targets}) == 1:
        count = jax.device_put(count, _replicated(targets[0]))
    else:
        # The parameters are on different devices. A count that is committed to none of them can
        # be used with any.
        count = jax.device_put(jax.device_get(count))
    return count


def _targets(target: object) -> dict[Path, Place]:
    """The devices or shardings by path. A single one has the empty path, which covers all."""
    targets = leaves_by_path(target)
    wrong = [where for where in targets.values() if not isinstance(where, Place)]
    if wrong or target is None:
        raise TypeError(
            "expected a jax.Device, a jax.sharding.Sharding or a pytree of them, such as "
            f"jax.devices('cpu')[0]; got {type(wrong[0] if wrong else target).__name__}"
        )
    return targets


def _replicated(where: Place) -> Place:
    return where.update(spec=PartitionSpec()) if isinstance(where, NamedSharding) else where
