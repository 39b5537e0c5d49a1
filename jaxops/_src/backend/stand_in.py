"""An operation that XLA replaces, through a Python callback, once it has chosen the shardings.

This is `jax.experimental.custom_partitioning`, without two costs that it would put on programs:

- JAX gives it the program's devices only if tracing saw it, and then forbids a second mesh, and
  export with an abstract mesh. The callback needs only the devices' numbers. So it is used here
  during lowering, unseen by tracing, and any devices stand in for the real ones.
- It names its callback by an address, so the program would never be found in the persistent
  compilation cache again. Here it is renamed after what it computes.
"""

import dataclasses
import functools
import hashlib
import itertools
import pathlib
import threading
from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import SdyShardingRule, custom_partitioning
from jax.extend.sharding import GSPMDSharding
from jax.interpreters import mlir
from jax.sharding import Mesh, Sharding
from jaxlib.xla_client import Device, OpSharding

from jaxops._src.backend import tracing
from jaxops._src.backend.op import Arrays
from jaxops._src.backend.sharding import without_mesh
from jaxops._src.backend.shards import Indices, Tiles, tile_type
from jaxops._src.backend.tracing import FlatFunction, Types, Values

_AXIS = "jaxops_devices"
_RENAMING = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Devices:
    """The devices of a program, as the callback sees them.

    Inside a `shard_map` that leaves some axes automatic, XLA partitions each group of devices
    that agree on the manual axes by itself, and numbers them within the group. Otherwise all the
    devices are one group.
    """

    stand_ins: tuple[Device, ...]
    groups: tuple[tuple[int, ...], ...]  # each has the program's numbers for its devices

    @classmethod
    def of(cls, ctx: mlir.LoweringRuleContext) -> "Devices | None":
        """Those of a lowering, or None where the callback cannot be used."""
        client, context = ctx.module_context.backend, ctx.module_context.axis_context
        if isinstance(context, mlir.SPMDAxisContext):
            mesh = context.mesh
            manual = [at for at, name in enumerate(mesh.axis_names) if name in context.manual_axes]
            numbers = np.arange(mesh.size).reshape(mesh.axis_sizes)
            numbers = np.moveaxis(numbers, manual, range(len(manual)))
            numbers = numbers.reshape(np.prod(numbers.shape[: len(manual)], dtype=int), -1)
        else:
            numbers = np.arange(context.num_devices)[None]
        stand_ins = tuple(client.devices()[: numbers.size]) if client else ()
        # The partitioner before Shardy would not read the stand-in's sharding rule.
        has_shardy = jax.config.values.get("jax_use_shardy_partitioner", True)
        if len(stand_ins) < numbers.size or not has_shardy:
            return None
        return cls(stand_ins, tuple(map(tuple, numbers.tolist())))

    def pick(self, choices: Sequence[int]) -> jax.Array:
        """This device's entry, of one for each device of a group."""
        table = np.zeros(len(self.stand_ins), np.int32)
        table[np.array(self.groups)] = choices
        return jnp.asarray(table)[lax.axis_index(_AXIS)]

    def sum(self, term: jax.Array, teams: Indices) -> jax.Array:
        """Sums over the devices in each row of `teams`, which numbers them within a group."""
        if teams.shape[1] == 1:
            return term
        everywhere = np.array(self.groups)[:, teams].reshape(-1, teams.shape[1])
        total: jax.Array = lax.psum(term, _AXIS, axis_index_groups=everywhere.tolist())
        return total


@dataclasses.dataclass(frozen=True)
class Replacement:
    """What each device computes, and how its arrays must be sharded. XLA reshards them to suit."""

    compute: FlatFunction | None  # None gives zeros
    args: Sequence[Tiles]
    results: Sequence[Tiles]


Replace = Callable[[Devices, Sequence[Tiles], Sequence[Tiles]], Replacement]


def lower(
    ctx: mlir.LoweringRuleContext,
    values: Values,
    results: Types,
    rule: SdyShardingRule,
    replace: Replace,
    description: str,
) -> Values:
    """Lowers a stand-in, for which XLA will call `replace` with the shardings that it chose.

    `description` must say all that the replacement depends on, beyond the rest of the program and
    the source of jaxops, in the same words in every process.
    """
    devices = Devices.of(ctx)
    assert devices
    settings = tuple(map(jax.config.values.get, ("jax_enable_x64", "jax_default_matmul_precision")))
    callback = _Callback(replace, devices, *settings)
    stand_in = custom_partitioning(lambda *_: _zeros(results))
    stand_in.def_partition(callback, decode_shardings=False, sharding_rule=rule)
    group = devices.stand_ins[: len(devices.groups[0])]
    module = ctx.module_context.replace(axis_context=mlir.ShardingContext(len(group), group))
    inner = ctx.replace(
        module_context=module, avals_out=tracing.plain_avals(results), tokens_out=None
    )
    with without_mesh():
        found = tracing.lower(stand_in, inner, values)
    _rename(
        cast(mlir.ir.OpView, found[0].owner), module, f"{description} {devices.groups} {settings}"
    )
    return found


@dataclasses.dataclass(frozen=True)
class _Callback:
    """Speaks JAX's terms for `replace`."""

    replace: Replace
    devices: Devices
    # A program may be compiled after the `with` block in which it was lowered has ended.
    enable_x64: bool
    matmul_precision: str | None

    def __call__(
        self, _: Mesh, args: Types, results: Types
    ) -> tuple[Mesh, FlatFunction, tuple[Sharding, ...], tuple[Sharding, ...]]:
        found = self.replace(
            self.devices, list(map(self._tiles, args)), list(map(self._tiles, results))
        )

        def compute(*tiles: jax.Array) -> Sequence[jax.Array]:
            with (
                without_mesh(),
                jax.enable_x64(self.enable_x64),
                jax.default_matmul_precision(self.matmul_precision),
            ):
                if found.compute is None:
                    return _zeros(tuple(map(tile_type, results, found.results)))
                return found.compute(*tiles)

        return (
            Mesh(np.array(self.devices.stand_ins), (_AXIS,)),
            compute,
            tuple(map(self._sharding, found.results, results)),
            tuple(map(self._sharding, found.args, args)),
        )

    def _tiles(self, array: jax.ShapeDtypeStruct) -> Tiles:
        count = len(self.devices.groups[0])
        sharding = array.sharding._to_xla_hlo_sharding(array.ndim)
        if not sharding.is_tiled():
            return np.zeros((count, array.ndim), np.int64)
        places = np.argsort(sharding.tile_assignment_devices())
        indices = np.unravel_index(places, sharding.tile_assignment_dimensions())
        return np.stack(indices, 1)[:, : array.ndim]

    def _sharding(self, tiles: Tiles, proposed: jax.ShapeDtypeStruct) -> Sharding:
        if np.array_equal(tiles, self._tiles(proposed)):
            return cast(Sharding, proposed.sharding)
        counts, proto = tiles.max(0) + 1, OpSharding()
        if counts.prod() > 1:
            proto.type, proto.replicate_on_last_tile_dim = OpSharding.Type.OTHER, True
            proto.tile_assignment_dimensions = [*counts.tolist(), len(tiles) // int(counts.prod())]
            proto.tile_assignment_devices = np.lexsort(tiles.T[::-1]).tolist()
        return GSPMDSharding(self.devices.stand_ins[: len(tiles)], proto)


def _zeros(types: Types) -> Arrays:
    return tuple(jnp.zeros(each.shape, each.dtype) for each in types)


def _rename(operation: mlir.ir.OpView, module: mlir.ModuleContext, description: str) -> None:
    """Gives the operation's callback a name that another process would give it too."""
    try:
        from jax._src.custom_partitioning import _sharding_callbacks
    except ImportError:  # the table is private, and without it a program only misses the cache
        return
    ours = _sharding_callbacks[
        mlir.ir.StringAttr(operation.attributes["backend_config"]).value_bytes
    ]
    digest = hashlib.sha256(_source_digest() + description.encode()).hexdigest()
    with _RENAMING:
        # Two calls can have one description, if they differ only in a function of the user's.
        for count in itertools.count():
            name = f"jaxops-{digest}-{count}"
            holder = _sharding_callbacks.setdefault(name.encode(), ours)
            if holder.partition == ours.partition:
                break
    module.add_keepalive(holder)  # JAX's table holds it only weakly
    operation.attributes["backend_config"] = mlir.ir.StringAttr.get(name)


@functools.cache
def _source_digest() -> bytes:
    """The kernels are not in the program that the cache sees, so their source must be."""
    files = sorted(pathlib.Path(__file__).parents[1].rglob("*"))
    texts = (each.read_bytes() for each in files if each.suffix in (".py", ".cu", ".h"))
    return hashlib.sha256(b"".join(texts)).digest()
