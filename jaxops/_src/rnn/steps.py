"""The order in which a layer takes its steps, and which of them count.

Arrays that only the passes exchange are `[T, D, B, ...]` in *step order*: a reverse direction has
its time axis flipped, so that every direction starts at index 0.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


@dataclasses.dataclass(frozen=True)
class Order:
    """Where the caller's arrays have time, and which way each direction runs through it."""

    time_major: bool
    reverse: tuple[bool, ...]

    @property
    def batch_axis(self) -> int:
        """Where `x`, `y` and `resets` have B."""
        return int(self.time_major)

    def steps_and_rows(self, x: jax.Array | jax.ShapeDtypeStruct) -> tuple[int, int]:
        """T and B."""
        return x.shape[1 - self.batch_axis], x.shape[self.batch_axis]

    def swap(self, array: jax.Array) -> jax.Array:
        """From the caller's layout to time-major, or back."""
        return array if self.time_major else array.swapaxes(0, 1)

    def to_steps(self, arrays: Sequence[jax.Array]) -> jax.Array:
        """From a time-major array for each direction to one in step order."""
        pairs = zip(arrays, self.reverse, strict=True)
        return jnp.stack([array[::-1] if reverse else array for array, reverse in pairs], 1)

    def from_steps(self, array: jax.Array) -> list[jax.Array]:
        """Undoes `to_steps`."""
        return [array[::-1, at] if flip else array[:, at] for at, flip in enumerate(self.reverse)]


class Masks(NamedTuple):
    """The arguments that say which steps count, and where the state starts afresh."""

    lengths: jax.Array | None = None  # [B] int32, in [0, T]
    mask: jax.Array | None = None  # bool, laid out like x; never together with `lengths`
    resets: jax.Array | None = None  # bool, laid out like x

    def simplified(self, order: Order, steps: int) -> "Masks":
        """From what a user may give to what the fields' comments promise."""
        mask, resets = (None if each is None else each.astype(bool) for each in self[1:])
        if self.lengths is None:
            return Masks(None, mask, resets)
        # Clip in the lengths' own dtype first, which may be narrower or wider than int32.
        lengths = jnp.clip(self.lengths, 0, min(jnp.iinfo(self.lengths.dtype).max, 2**31 - 1))
        lengths = jnp.minimum(lengths.astype(jnp.int32), steps)
        if mask is None:
            return Masks(lengths, None, resets)
        return Masks(None, mask & order.swap(_times(steps)[..., 0] < lengths[None]), resets)

    @property
    def skips(self) -> bool:
        """Whether some steps may not count."""
        return self.lengths is not None or self.mask is not None

    def live(self, order: Order, steps: int) -> jax.Array | None:
        """`[T, B, 1]`, false where a row skips a time. None if none does."""
        if self.lengths is not None:
            return _times(steps) < self.lengths[None, :, None]
        return None if self.mask is None else order.swap(self.mask)[..., None]

    def in_steps(self, order: Order, steps: int) -> "Flags":
        """The same, for the time loop."""
        live, fresh = self.live(order, steps), None
        if self.resets is not None:
            ahead = order.swap(self.resets)[..., None]
            ahead = later = ahead if live is None else ahead & live
            if self.mask is not None and any(order.reverse):
                # The reset of the first live time from t on: the low bit of the least code.
                codes = jnp.where(
                    order.swap(self.mask)[..., None],
                    2 * _times(steps) + ahead.astype(jnp.int32),
                    2 * steps,
                )
                later = lax.cummin(codes, reverse=True) % 2 == 1
            # Going backwards, a reset comes just before the live step that precedes it in time.
            behind = jnp.concatenate([later[1:], jnp.zeros_like(later[:1])])
            behind = behind if live is None else behind & live
            fresh = order.to_steps([behind if reverse else ahead for reverse in order.reverse])
        return Flags(None if live is None else order.to_steps([live] * len(order.reverse)), fresh)


class Flags(NamedTuple):
    """Booleans `[T, D, B, 1]` in step order, or None where the call has no such thing."""

    live: jax.Array | None  # false at a step that is skipped
    fresh: jax.Array | None  # the state is zeroed before this step, which is live


def only(live: jax.Array | None, array: jax.Array) -> jax.Array:
    """Zeros where `live` is false, whatever was there."""
    return array if live is None else jnp.where(live, array, 0)


def cleared(fresh: jax.Array | None, state: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
    """The state, with zeros where `fresh` is true."""
    return tuple(part if fresh is None else jnp.where(fresh, 0, part) for part in state)


def held(
    live: jax.Array | None, new: Sequence[jax.Array], old: Sequence[jax.Array]
) -> tuple[jax.Array, ...]:
    """The new state where `live` is true, and the old one elsewhere."""
    pairs = zip(new, old, strict=True)
    return tuple(now if live is None else jnp.where(live, now, was) for now, was in pairs)


def dropped(dropout: jax.Array | None, h: jax.Array) -> jax.Array:
    """Applies recurrent dropout's factors, to an h or to its gradient."""
    return h if dropout is None else h * jnp.broadcast_to(dropout, h.shape)


def _times(steps: int) -> jax.Array:
    return jnp.arange(steps, dtype=jnp.int32)[:, None, None]
