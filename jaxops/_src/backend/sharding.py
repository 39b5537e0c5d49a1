"""Calls inside `shard_map`, and on meshes with explicit axes."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

import jax
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

T = TypeVar("T")

MeshAxes = str | tuple[str, ...] | None  # one entry of a `PartitionSpec`


def vary_together(args: T) -> T:
    """Inside `shard_map`, makes all arrays vary over the same axes.

    The cast transposes to the `psum` that a replicated weight's gradient needs.
    """

    def varying(array: jax.Array) -> frozenset[str]:
        return frozenset(jax.typeof(array).manual_axis_type.varying)

    def cast(array: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - varying(array), key=str))
        return lax.pcast(array, missing, to="varying") if missing else array

    axes = frozenset[str]().union(*map(varying, jax.tree.leaves(args)))
    varied: T = jax.tree.map(cast, args)
    return varied


def without_mesh() -> AbstractContextManager[None]:
    """A context for tracing one device's code, to which a mesh would add reshardings."""
    return jax.sharding.use_abstract_mesh(AbstractMesh((), ()))


def axes_of(array: jax.Array) -> tuple[MeshAxes, ...]:
    """The explicit mesh axes that each dimension is sharded over, or None."""
    spec: tuple[MeshAxes, ...] = tuple(jax.typeof(array).sharding.spec)
    return spec + (None,) * (array.ndim - len(spec))


def shard_count(array: jax.Array, dimensions: slice) -> int | None:
    """How many ways these dimensions are sharded, or None if that is left to the compiler."""
    mesh = jax.typeof(array).sharding.mesh
    if mesh.empty or mesh.auto_axes:
        return None
    return math.prod(mesh.shape[name] for name in jax.tree.leaves(axes_of(array)[dimensions]))


def on_automatic_axes(fun: Callable[..., T], args: tuple[object, ...], specs: object) -> T:
    """Returns `fun(*args)`, leaving any explicit mesh axes to the compiler meanwhile.

    On explicit axes every operation must state how its result is sharded, which the ops' insides
    do not. So only the result is typed, by `specs`: a pytree prefix of it that holds
    `PartitionSpec`s.
    """
    sharded = next((each for each in jax.tree.leaves(args) if any(axes_of(each))), None)
    if sharded is None:
        return fun(*args)
    mesh = jax.typeof(sharded).sharding.mesh
    shardings = jax.tree.map(
        lambda spec: NamedSharding(mesh, spec),
        specs,
        is_leaf=lambda node: isinstance(node, PartitionSpec),
    )
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(fun, axes=mesh.explicit_axes, out_sharding=shardings)
        if mesh.manual_axes:
            # A residual that crosses the edge of a `shard_map` comes back typed for the explicit
            # axes, and JAX then refuses it. So only the arguments are kept for the backward pass.
            automatic = jax.checkpoint(automatic, prevent_cse=False)
        result: T = automatic(*args)
    return result
