"""How devices can share a pass, given the shardings that XLA has chosen for its arrays.

This is arithmetic on device numbers alone. A sharding is held as `Tiles`: for each device and each
axis of the array, which of the axis's equal tiles the device holds. A matrix whose rows are sharded
over the first axis of a 2 x 2 mesh has the tiles

    [[0, 0], [0, 0], [1, 0], [1, 0]]

One column of that, here `[0, 0, 1, 1]`, is a *cut*. Each of a call's splits divides the work into
*parts* by one such cut, and a `Sharing` says which part of each split every device computes.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np
from numpy.typing import NDArray

from jaxops._src.backend.call import Axes
from jaxops._src.backend.lists import Types

Indices = NDArray[np.int64]  # [devices]: a tile or a part for each, counted from 0
Tiles = NDArray[np.int64]  # [devices, axes of the array]


@dataclasses.dataclass(frozen=True)
class Operand:
    """An argument or a result of a pass."""

    type: jax.ShapeDtypeStruct  # of the whole array
    tiles: Tiles  # the sharding that XLA proposes
    axes: tuple[int | None, ...]  # for each split: the axis that it cuts here, if any


@dataclasses.dataclass(frozen=True)
class Sharing:
    """Which part of a pass each device computes."""

    splits: tuple[Axes, ...]
    args: tuple[Operand, ...]
    results: tuple[Operand, ...]
    parts: tuple[Indices, ...]  # for each split, the part that each device computes

    @classmethod
    def of(cls, splits: tuple[Axes, ...], types: Types, tiles: Sequence[Tiles]) -> "Sharing":
        """Cuts each split as finely as any array is cut. The arguments precede the results."""
        axes = zip(*(each.args + each.results for each in splits), strict=True)
        operands = tuple(Operand(*each) for each in zip(types, tiles, axes, strict=True))
        uncut = np.zeros(len(tiles[0]), np.int64)
        parts: list[Indices] = []
        for at, split in enumerate(splits):
            cuts = [each.tiles[:, axis] for each in operands if (axis := each.axes[at]) is not None]
            # A cut must be independent of those already taken, and keep channel groups whole.
            usable = [
                cut
                for cut in cuts
                if _form_a_grid([*parts, cut]) and (split.channel_groups or 0) % _count(cut) == 0
            ]
            parts.append(max([uncut, *usable], key=_count))
        count = len(splits[0].args)
        return cls(splits, operands[:count], operands[count:], tuple(parts))

    @property
    def part_count(self) -> int:
        """Into how many different parts the work is cut."""
        return math.prod(map(_count, self.parts))

    @property
    def channel_parts(self) -> int:
        """Into how many parts the channels are cut."""
        pairs = zip(self.parts, self.splits, strict=True)
        return math.prod(_count(parts) for parts, split in pairs if split.channel_groups)

    def would_gather(self) -> Operand | None:
        """An argument that the devices would have to gather, although "xla" might not."""
        for split in self.splits:
            for at, axis in sorted(split.never_gathered):
                if self.args[at].tiles[:, axis].any():
                    return self.args[at]
        return next((each for each in self.args if not self._suits(each)), None)

    def would_repeat(self) -> Operand | None:
        """A result, other than a sum, of which each device would compute more than it keeps."""
        unsummed = (each for each in self.results if not self._is_weight(each))
        return next((each for each in unsummed if not self._suits(each)), None)

    def tiles(self, operand: Operand) -> Tiles:
        """The sharding with which each device holds just what its part reads or writes."""
        tiles = np.zeros_like(operand.tiles)
        for axis, parts in zip(operand.axes, self.parts, strict=True):
            if axis is not None:
                tiles[:, axis] = parts
        return tiles

    def tile_type(self, operand: Operand) -> jax.ShapeDtypeStruct:
        """What each device holds of an array."""
        return tile_type(operand.type, self.tiles(operand))

    def unpadded_types(self) -> list[Types | None]:
        """For each device, its arguments without the padding, or None if its part is empty."""
        shapes, empty = [], np.zeros(len(self.parts[0]), bool)
        for each in self.args:
            tile = np.array(self.tile_type(each).shape, np.int64)
            real = np.clip(np.array(each.type.shape, np.int64) - self.tiles(each) * tile, 0, tile)
            empty |= ((real == 0) & (tile > 0)).any(1)
            shapes.append(map(tuple, real.tolist()))
        dtypes = [each.type.dtype for each in self.args]
        on_devices = list(zip(*shapes, strict=True))
        types = {each: tuple(map(jax.ShapeDtypeStruct, each, dtypes)) for each in set(on_devices)}
        return [None if no else types[each] for each, no in zip(on_devices, empty, strict=True)]

    def summing_groups(self, result: Operand) -> Indices:
        """The devices that must add up their terms of a result: `[groups, devices in each]`."""
        pairs = list(zip(result.axes, self.parts, strict=True))
        kept = [parts for axis, parts in pairs if axis is not None]
        summed = [parts for axis, parts in pairs if axis is None]
        # Devices that compute the same part must be in different groups, or it would count twice.
        # So they are numbered as copies. Sorting by copy, and then by the tile that a device keeps,
        # puts the members of each group next to each other.
        copies = np.argsort(np.lexsort(self.parts)) % (len(self.parts[0]) // self.part_count)
        return np.lexsort([*summed, *kept, copies]).reshape(-1, math.prod(map(_count, summed)))

    def _is_weight(self, operand: Operand) -> bool:
        """Whether the examples share this array, as they do a weight or a sum over them."""
        return bool(self._examples_sharing(operand))

    def _examples_sharing(self, operand: Operand) -> list[int]:
        """The indices of the splits of examples that do not cut this array."""
        pairs = enumerate(zip(operand.axes, self.splits, strict=True))
        return [at for at, (axis, split) in pairs if axis is None and split.channel_groups is None]

    def _suits(self, operand: Operand) -> bool:
        """Whether an array is sharded only as the work is cut, or else as FSDP shards a weight.

        FSDP spreads a weight over the very devices that the examples are spread over. Then
        something must be gathered, whatever the implementation. The largest argument tells where
        the examples are, since XLA would sooner move a small one, such as the labels.
        """
        examples = [self._cut_of_largest(at) for at in self._examples_sharing(operand)]
        own = self.tiles(operand)
        return all(
            _follows_from(operand.tiles[:, axis], [own[:, axis], *examples])
            for axis in range(operand.type.ndim)
        )

    def _cut_of_largest(self, split: int) -> Indices:
        largest = self.args[self.splits[split].largest(tuple(each.type for each in self.args))]
        return largest.tiles[:, largest.axes[split]]


def tile_type(whole: jax.ShapeDtypeStruct, tiles: Tiles) -> jax.ShapeDtypeStruct:
    """What each device holds of an array. XLA pads an axis that the devices do not divide."""
    shape = -(-np.array(whole.shape, np.int64) // (tiles.max(0) + 1))
    return jax.ShapeDtypeStruct(tuple(shape.tolist()), whole.dtype)


def _count(indices: Indices) -> int:
    """How many different tiles or parts a cut has."""
    return int(indices.max()) + 1


def _combinations(cuts: Sequence[Indices]) -> Indices:
    """How many devices have each of the combinations of indices that occur."""
    return np.unique(
        np.ravel_multi_index(tuple(cuts), tuple(map(_count, cuts))), return_counts=True
    )[1]


def _form_a_grid(cuts: Sequence[Indices]) -> bool:
    """Whether all combinations occur equally often, as they do for different axes of a mesh."""
    return bool((_combinations(cuts) * math.prod(map(_count, cuts)) == len(cuts[0])).all())


def _follows_from(cut: Indices, others: Sequence[Indices]) -> bool:
    """Whether devices that agree in all the others agree in `cut` too."""
    return len(_combinations([cut, *others])) == len(_combinations(others))
