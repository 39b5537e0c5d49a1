"""How the linear loss cuts its N tokens and V classes into tiles, and loops over them."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._src.backend.target import Target
from jaxops._src.losses.spec import LinearArgs, LossSpec

# Each tile of tokens reads and writes the kernel's whole gradient. These many tokens hide that
# behind the arithmetic; with fewer than the last, recomputing the logits is the cheaper way.
_CPU_TOKENS, _ACCELERATOR_TOKENS, _FEWEST_TOKENS = 256, 1024, 64
_SMALL_TILE = 2**22  # logits: below this, larger tiles are worth their memory
_SMALLEST_TILE = (8, 128)  # tokens and classes


def _scratch(args: LinearArgs, tokens: int, classes: int) -> int:
    """A bound, in bytes, on what both passes hold at once with tiles of this size."""
    count, width = _token_count(args), args.x.shape[1]
    whole = count * (2 * width + 16) + 4 * args.kernel.shape[1]  # dx, and vectors
    # A tile of the kernel, a term of its gradient, their sum and its cast. A whole kernel of the
    # sums' dtype is read in place and summed in the result, which leaves only the term.
    in_place = classes == args.kernel.shape[1] and args.kernel.dtype == args.targets.weight.dtype
    tile = (3 * tokens + (1 if in_place else 4) * width) * classes + 4 * tokens * width
    return (whole + tile) * args.targets.weight.dtype.itemsize + 2**14


def _token_count(args: LinearArgs) -> int:
    """N, or a stand-in when `jax.export` has made it symbolic."""
    return args.x.shape[0] if isinstance(args.x.shape[0], int) else _ACCELERATOR_TOKENS


def slices_bits(target: Target, array: jax.Array) -> bool:
    """On a CPU, XLA widens a whole bfloat16 array to slice or update it, but not its bits.

    Turning the kernel gradient's bits back into bfloat16 then costs one copy of it.
    """
    return target.platform == "cpu" and array.dtype == jnp.bfloat16


def check_limit(spec: LossSpec, target: Target, args: LinearArgs) -> None:
    """Raises if no tile is small enough for `memory_limit`."""
    tokens, classes = map(min, _SMALLEST_TILE, (_token_count(args), args.kernel.shape[1]))
    copy = _kernel_bytes(args) if classes < args.kernel.shape[1] else 0
    least, on_cpu = (
        _scratch(args, tokens, classes) + copy * slices_bits(each, args.kernel)
        for each in (target, Target("cpu"))
    )
    if spec.memory_limit is not None and spec.memory_limit < least:
        elsewhere = f" on a CPU, or {least} elsewhere" if least != on_cpu else ""
        raise ValueError(
            f"memory_limit is {spec.memory_limit} bytes, but x of shape {args.x.shape} with "
            f"{args.kernel.shape[1]} classes needs at least {on_cpu} bytes{elsewhere}; raise it"
        )


def splits_classes(spec: LossSpec, args: LinearArgs) -> bool:
    """Whether the limit forces tiles of classes. It decides what is saved, on every target."""
    tokens, classes = min(_FEWEST_TOKENS, _token_count(args)), args.kernel.shape[1]
    too_large = (
        spec.memory_limit is not None and _scratch(args, tokens, classes) > spec.memory_limit
    )
    return too_large and classes > _SMALLEST_TILE[1]


def tile_shape(spec: LossSpec, target: Target, args: LinearArgs) -> tuple[int, int]:
    """The most tokens and classes that a tile may have."""
    count, classes = max(_token_count(args), 1), args.kernel.shape[1]

    def fits(tokens: int, classes: int) -> bool:
        return (
            spec.memory_limit is None
            or _scratch(args, tokens, classes) <= spec.memory_limit - set_aside
        )

    set_aside = 0
    usual = _CPU_TOKENS if target.platform == "cpu" else _ACCELERATOR_TOKENS
    if not splits_classes(spec, args):
        # A generous limit buys speed, up to where larger tiles stop helping.
        most = max(usual if spec.memory_limit is None else 4 * usual, _SMALL_TILE // classes)
        return _largest(
            lambda size: fits(size, classes),
            min(count, most * math.prod(spec.shards or [target.devices])),
        ), classes
    if spec.shards is None and reduces_once(spec, target, args):
        set_aside += _kernel_bytes(args)
    if slices_bits(target, args.kernel):
        check_limit(spec, target, args)
        set_aside += _kernel_bytes(args)
    side = _largest(lambda size: fits(min(size, count), min(size, classes)), 8 * usual)
    tokens = min(side, count)
    return tokens, _largest(lambda size: fits(tokens, size), classes)


def axes(spec: LossSpec, target: Target, args: LinearArgs) -> tuple["Axis", "Axis"]:
    """The tokens and the classes, cut into tiles."""
    sizes, shards = (args.x.shape[0], args.kernel.shape[1]), spec.shards or [target.devices] * 2
    tokens, classes = map(Axis.of, sizes, tile_shape(spec, target, args), shards)
    return tokens, classes


def reduces_once(spec: LossSpec, target: Target, args: LinearArgs) -> bool:
    """Whether, with tiles of classes, devices add up the kernel's gradient after the last tile.

    Until then each holds its own term, in the result's own memory if the tokens are sharded. But
    should it be the classes, a term is a whole kernel. So where the compiler will decide, and the
    limit has no room for that, they add up each tile instead: the same bytes in more messages.
    """
    if spec.shards is not None or target.devices == 1:
        return target.devices > 1
    least = _scratch(args, *_SMALLEST_TILE)
    return 2 * _kernel_bytes(args) + least <= (spec.memory_limit or 0)


def _kernel_bytes(args: LinearArgs) -> int:
    return args.kernel.size * args.kernel.dtype.itemsize


def _largest(fits: Callable[[int], bool], most: int) -> int:
    low, high = 1, most
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if fits(middle) else (low, middle - 1)
    return low


class Window(NamedTuple):
    """One tile along an axis. The last tile overlaps the one before, so nothing is padded."""

    start: Any
    size: int
    new: jax.Array | None  # [size] bool: not yet seen. None where tiles never overlap

    def take(self, array: jax.Array, axis: int) -> jax.Array:
        """This tile of `array`."""
        return lax.dynamic_slice_in_dim(array, self.start, self.size, axis)

    def take_large(self, target: Target, array: jax.Array, shape: Any, axis: int) -> jax.Array:
        """`take` of `array.reshape(shape)`, without letting XLA widen it all: see `slices_bits`."""
        if not slices_bits(target, array):
            return self.take(array.reshape(shape), axis)
        # Tied to the loop, or XLA would convert it all beforehand.
        array, start = lax.optimization_barrier((array, self.start))
        bits = lax.bitcast_convert_type(array, jnp.uint16).reshape(shape)
        return lax.bitcast_convert_type(self._replace(start=start).take(bits, axis), array.dtype)

    def put(self, array: jax.Array, values: jax.Array, axis: int) -> jax.Array:
        """`array`, with the new part of this tile set to `values`."""
        values = values.astype(array.dtype)
        if self.new is not None:
            others = [each for each in range(array.ndim) if each != axis]
            values = jnp.where(jnp.expand_dims(self.new, others), values, self.take(array, axis))
        return lax.dynamic_update_slice_in_dim(array, values, self.start, axis)


@dataclasses.dataclass(frozen=True)
class Axis:
    """An axis seen as `[blocks, length]`, with tiles cut along `length`.

    On several devices each tile then takes an equal part of every shard, however the axis turns
    out to be sharded, and no tile has to be gathered.
    """

    blocks: int
    length: int
    tile: int

    @classmethod
    def of(cls, size: Any, tile: int, devices: int) -> "Axis":
        """Cuts `size` into even tiles of at most `tile`."""
        if not isinstance(size, int):
            return cls(1, size, jax.core.min_dim(size, tile))
        blocks = math.gcd(size, devices)
        length, most = size // blocks, max(tile // blocks, 1)
        if length <= most:
            return cls(blocks, length, length)
        unit = 128 if most >= 1024 else 8 if most >= 8 else 1  # matrix units like round sizes
        count = -(-length // (most // unit * unit))
        return cls(blocks, length, -(-length // (count * unit)) * unit)

    def split(self, array: jax.Array, axis: int = 0) -> jax.Array:
        """Reshapes `axis` of `array` to `[blocks, length]`."""
        shape = array.shape
        return array.reshape(*shape[:axis], self.blocks, self.length, *shape[axis + 1 :])

    def loop(self, body: Callable[[Window, Any], Any], carry: Any) -> Any:
        """Runs `carry = body(window, carry)` over the tiles."""
        if self.tile == self.length:
            return body(Window(0, self.tile, None), carry)

        def step(index: jax.Array, carry: Any) -> Any:
            start = jnp.minimum(index * self.tile, self.length - self.tile)
            new = start + jnp.arange(self.tile, dtype=jnp.int32) >= index * self.tile
            return body(Window(start, self.tile, None if divides else new), carry)

        divides = isinstance(self.length, int) and self.length % self.tile == 0
        count = (self.length + self.tile - 1) // self.tile
        return lax.fori_loop(jnp.int32(0), jnp.asarray(count, jnp.int32), step, carry)
