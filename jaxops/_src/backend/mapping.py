"""`vmap` of a call, as another call. There are two ways to do it.

If only arrays of examples are mapped, the mapped axis is *folded* into their batch axis, and the
implementation runs once on the larger batch. If a weight is mapped too, or the op has no batch
axis, the implementation itself is *mapped* with `jax.vmap`.
"""

import abc
import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._src.backend import lists
from jaxops._src.backend.backends import KernelBackend
from jaxops._src.backend.call import Axes, Call, Wanted
from jaxops._src.backend.choice import Choice
from jaxops._src.backend.lists import Flags, MappedAxes, Tangents, Types
from jaxops._src.backend.op import Arrays
from jaxops._src.backend.target import Target


def vmap(call: Call, axes: MappedAxes, args: Types) -> "Vmapped":
    """The mapped call. `axes` is 0 for each argument that has the mapped axis, in front."""
    examples = call.example_axes(None, lists.unmapped(args, axes))
    is_empty = args[axes.index(0)].shape[0] == 0  # `_Folded` would divide by this size
    if examples is None or is_empty:
        return _mapped(call, axes)
    maps_a_weight = any(
        mapped is not None and example_axis is None
        for mapped, example_axis in zip(axes, examples.args, strict=True)
    )
    return _mapped(call, axes) if maps_a_weight else _folded(call, axes)


class Vmapped(Call):
    """A call whose arguments and results have one more axis than those of the inner call."""

    def __init__(self, call: Call, axes: MappedAxes) -> None:
        self.name, self.has_backward = call.name, call.has_backward
        self._call, self._axes = call, axes

    @property
    def description(self) -> str:
        return f"{type(self).__name__}({self._call.description}, {self._axes})"

    @abc.abstractmethod
    def result_axes(self, wanted: Wanted, args: Types) -> tuple[list[int], list[int]]:
        """Where each output, and each residual, has the mapped axis."""

    @abc.abstractmethod
    def _inner_types(self, args: Types) -> Types:
        """The arguments that the implementation is given."""

    def result_types(self, wanted: Wanted, args: Types) -> tuple[Types, Types]:
        def mapped(one: jax.ShapeDtypeStruct, at: int) -> jax.ShapeDtypeStruct:
            shape = (*one.shape[:at], self._size(args), *one.shape[at:])
            return jax.ShapeDtypeStruct(shape, one.dtype)

        outputs, saved = self._call.result_types(wanted, self._unmapped(args))
        output_axes, saved_axes = self.result_axes(wanted, args)
        return tuple(map(mapped, outputs, output_axes)), tuple(map(mapped, saved, saved_axes))

    def choose(self, target: Target, args: Types, backward: bool = False) -> Choice:
        return self._call.choose(target, self._inner_types(args), backward)

    def kernels(self, target: Target, args: Types) -> tuple[KernelBackend, ...]:
        return self._call.kernels(target, self._inner_types(args))

    def splits(self, wanted: Wanted, args: Types) -> tuple[Axes, ...]:
        outputs, saved = self.result_axes(wanted, args)
        inner = self._call.splits(wanted, self._unmapped(args))
        shifted = (self._shifted(each, wanted, args) for each in inner)
        # Devices can share the mapped axis, as well as whatever the inner call lets them share.
        return Axes(self._axes, tuple(outputs), tuple(saved)), *shifted

    def is_linear(self, moving: Flags) -> bool:
        return self._call.is_linear(moving)

    def _shifted(self, inner: Axes, wanted: Wanted, args: Types) -> Axes:
        """The inner call's axes, counted in arrays that have the mapped axis too."""

        def shift(axis: int | None, mapped: int | None) -> int | None:
            return axis if axis is None or mapped is None or axis < mapped else axis + 1

        outputs, saved = self.result_axes(wanted, args)
        pairs = ((at, axis + (self._axes[at] == 0)) for at, axis in inner.never_gathered)
        return dataclasses.replace(
            inner,
            args=tuple(map(shift, inner.args, self._axes)),
            outputs=tuple(map(shift, inner.outputs, outputs)),
            saved=tuple(map(shift, inner.saved, saved)),
            never_gathered=frozenset(pairs),
        )

    def _size(self, args: Sequence[lists.Shaped]) -> int:
        """The length of the mapped axis."""
        return args[self._axes.index(0)].shape[0]

    def _unmapped(self, args: Types) -> Types:
        return lists.unmapped(args, self._axes)


class _Mapped(Vmapped):
    """Maps the implementation, so a kernel runs once for each entry of the mapped axis."""

    def result_axes(self, wanted: Wanted, args: Types) -> tuple[list[int], list[int]]:
        outputs, saved = self._call.result_types(wanted, self._unmapped(args))
        return [0] * len(outputs), [0] * len(saved)

    def reference(self, *args: jax.Array) -> Sequence[jax.Array]:
        return jax.vmap(self._call.reference, self._axes)(*args)

    def forward(self, choice: Choice, wanted: Wanted, args: Arrays) -> tuple[Arrays, Arrays]:
        return jax.vmap(functools.partial(self._call.forward, choice, wanted), (self._axes,))(args)

    def backward(
        self, choice: Choice, wanted: Flags, args: Arrays, saved: Arrays, cotangents: Tangents
    ) -> Sequence[jax.Array]:
        one = functools.partial(self._call.backward, choice, wanted)
        gradients = jax.vmap(one, (self._axes, 0, 0))(args, saved, cotangents)
        return lists.sum_unmapped(gradients, lists.select(self._axes, wanted))

    def _inner_types(self, args: Types) -> Types:
        return self._unmapped(args)


class _Folded(Vmapped):
    """Merges the mapped axis with that of the examples, and separates them again in the results.

    This is done inside each pass, and not around the primitive, because XLA gathers a sharded axis
    in order to merge another in front of it. Within its own shard, a device merges them for free.
    """

    def result_axes(self, wanted: Wanted, args: Types) -> tuple[list[int], list[int]]:
        examples = self._examples(wanted, args)
        return lists.present(examples.outputs), lists.present(examples.saved)

    def example_axes(self, wanted: Wanted, args: Types) -> Axes | None:
        return self._shifted(self._examples(wanted, args), wanted, args)

    def reference(self, *args: jax.Array) -> Sequence[jax.Array]:
        return self._unfolded(self._call.reference(*self._merged(args)), (), None, args)[0]

    def tangents(self, args: Sequence[jax.Array], tangents: Tangents) -> Sequence[jax.Array]:
        # Merging gives zeros as the tangents of fixed arguments. They are made None again below.
        merged, dots = lists.partial_jvp(lambda *xs: self._merged(xs), args, tangents)
        moving = lists.are_present(tangents)
        found = self._call.tangents(merged, lists.scatter(lists.select(dots, moving), moving))
        return self._unfolded(found, (), None, args)[0]

    def forward(self, choice: Choice, wanted: Wanted, args: Arrays) -> tuple[Arrays, Arrays]:
        return self._unfolded(*self._call.forward(choice, wanted, self._merged(args)), wanted, args)

    def backward(
        self, choice: Choice, wanted: Flags, args: Arrays, saved: Arrays, cotangents: Tangents
    ) -> Sequence[jax.Array]:
        output_axes, saved_axes = self.result_axes(wanted, lists.types_of(args))
        pairs = zip(cotangents, output_axes, strict=True)
        cotangents = [None if each is None else _merge(each, at) for each, at in pairs]
        saved = tuple(map(_merge, saved, saved_axes))
        found = self._call.backward(choice, wanted, self._merged(args), saved, cotangents)
        # Merging is linear, and its transpose gives each gradient the shape of its argument.
        return lists.partial_vjp(
            lambda *xs: self._merged(xs), args, wanted, lists.scatter(found, wanted)
        )

    def _inner_types(self, args: Types) -> Types:
        return lists.types_of(jax.eval_shape(self._merged, args))

    def _examples(self, wanted: Wanted, args: Types) -> Axes:
        examples = self._call.example_axes(wanted, self._unmapped(args))
        assert examples
        return examples

    def _merged(self, args: Sequence[jax.Array]) -> Arrays:
        """The inner call's arguments. Examples that are not mapped are repeated for each entry."""

        def merged(arg: jax.Array, axis: int | None, at: int | None) -> jax.Array:
            if at is None:
                return arg
            if axis is None:
                arg = jnp.broadcast_to(arg, (self._size(args), *arg.shape))
            return _merge(jnp.moveaxis(arg, 0, at), at)

        examples = self._examples(None, lists.types_of(args))
        return tuple(map(merged, args, self._axes, examples.args))

    def _unfolded(
        self,
        outputs: Sequence[jax.Array],
        saved: Arrays,
        wanted: Wanted,
        args: Sequence[jax.Array],
    ) -> tuple[Arrays, Arrays]:
        """The inner call's results, each with its axis of examples split in two again."""

        def unfold(array: jax.Array, at: int) -> jax.Array:
            shape, size = array.shape, self._size(args)
            return array.reshape(*shape[:at], size, shape[at] // size, *shape[at + 1 :])

        output_axes, saved_axes = self.result_axes(wanted, lists.types_of(args))
        return tuple(map(unfold, outputs, output_axes)), tuple(map(unfold, saved, saved_axes))


def _merge(array: jax.Array, at: int) -> jax.Array:
    """Makes one axis of `at` and the next."""
    return lax.collapse(array, at, at + 2)


# JAX's caches compare calls by identity, so the same request must give the same object.
_mapped = functools.lru_cache(maxsize=1024)(_Mapped)
_folded = functools.lru_cache(maxsize=1024)(_Folded)
