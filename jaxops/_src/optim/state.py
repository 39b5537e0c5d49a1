"""The public state of RMSProp."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from jaxops._src.optim import encoding, placement
from jaxops._src.optim import record as records
from jaxops._src.optim.paths import PyTree

Tree = TypeVar("Tree")


class RmsPropMomentumState(NamedTuple):
    """The momentum of `rmsprop`: `buf = momentum * buf + g / (sqrt(v) + eps)`.

    Attributes:
        buf: A pytree shaped like the parameters. With `lr_in_momentum`, each term added to it has
            been multiplied by the learning rate of its step.

    Example:
        >>> momentum = jaxops.RmsPropMomentumState({"w": jnp.array([0.5, -2.0])})
        >>> record = momentum.to_device(jax.devices()[0]).to_record("half")
        >>> print(jaxops.RmsPropMomentumState.from_record(record).buf["w"])
        [ 0.5 -2. ]
    """

    buf: PyTree

    def to_device(self, device_or_sharding: object) -> RmsPropMomentumState:
        """Returns the buffer on a device or sharding; see `RmsPropState.to_device`."""
        return RmsPropMomentumState(placement.place("buf", self.buf, device_or_sharding))

    def to_record(self, precision: str = "full") -> dict[str, np.ndarray]:
        """Returns the buffer as a dict of NumPy arrays; see `RmsPropState.to_record`."""
        return records.write("RmsPropMomentumState", {"buf": _to_host(self.buf)}, precision)

    @classmethod
    def from_record(
        cls, record: Mapping[str, object], *, device: object = None
    ) -> RmsPropMomentumState:
        """Reads what `to_record` returned; see `RmsPropState.from_record`."""
        state = cls(records.read("RmsPropMomentumState", record, ["buf"])["buf"])
        return jax.device_put(state) if device is None else state.to_device(device)


class RmsPropState(NamedTuple):
    """The state of `rmsprop`. Its structure and dtypes are the same at every step.

    Attributes:
        count: The number of steps taken, an int32 scalar.
        square_avg: A pytree shaped like the parameters: the moving average `v` of `|g|^2`, or
            when centered the variance, `v - |grad_avg|^2`.
        grad_avg: The moving average of the gradients, shaped likewise; None unless centered.
        momentum: An `RmsPropMomentumState`; None without momentum.

    Example:
        >>> optimizer = jaxops.rmsprop(0.01, decay=0.75)
        >>> _, state = optimizer.update({"w": jnp.array([2.0])}, optimizer.init({"w": jnp.ones(1)}))
        >>> restored = jaxops.RmsPropState.from_record(state.to_record())
        >>> print(restored.count, restored.square_avg["w"], restored.grad_avg)
        1 [1.] None
    """

    count: jax.Array  # type: ignore[assignment]  # optax's name for it; hides tuple.count
    square_avg: PyTree
    grad_avg: PyTree | None
    momentum: RmsPropMomentumState | None

    def to_device(self, device_or_sharding: object) -> RmsPropState:
        """Returns the same state somewhere else.

        Args:
            device_or_sharding: A `jax.Device` or a `jax.sharding.Sharding` for every array, or a
                pytree of them shaped like the parameters or a prefix of them. Scalars, such as
                `count`, are replicated.
        """
        target = device_or_sharding
        return RmsPropState(
            placement.place_count(self.count, target),
            placement.place("square_avg", self.square_avg, target),
            placement.place("grad_avg", self.grad_avg, target),
            None if self.momentum is None else self.momentum.to_device(target),
        )

    def to_record(self, precision: str = "full") -> dict[str, np.ndarray]:
        """Returns the state as a flat, versioned dict of NumPy arrays.

        Orbax, `flax.serialization` and `np.savez` can all save it.

        Args:
            precision: "full" keeps every bit. "double" does too, as float64. "half" keeps 16 bits
                of each value, with the range of float32 and a relative error of at most 1/256;
                an array of `grad_avg` keeps 32 if the gradient is too steady for 16.
        """
        state = _to_host(self)
        trees = {"count": state.count, "square_avg": state.square_avg, "grad_avg": state.grad_avg}
        if state.momentum is not None:
            trees["buf"] = state.momentum.buf
        exact = set()
        if precision == "half" and state.grad_avg is not None:
            pairs = zip(*map(jax.tree.leaves, (state.grad_avg, state.square_avg)), strict=True)
            exact = {
                records.entry_name("grad_avg", number)
                for number, (mean, variance) in enumerate(pairs)
                if encoding.mean_needs_exact(mean, variance)
            }
        return records.write("RmsPropState", trees, precision, exact)

    @classmethod
    def from_record(cls, record: Mapping[str, object], *, device: object = None) -> RmsPropState:
        """Reads what `to_record` returned, in the dtypes that the state had.

        A container comes back as its own class if that class has been imported and its static
        data are Python literals. object other becomes an `OrderedDict` with the same keys, which
        `update` accepts just as well.

        Args:
            record: The dict, as saved or as a serializer restored it.
            device: What `to_device` takes. None means the default device.

        Raises:
            ValueError: The record is damaged, or from a newer version of jaxops.
        """
        trees = records.read("RmsPropState", record, ["count", "square_avg", "grad_avg"])
        momentum = RmsPropMomentumState(trees["buf"]) if "buf" in trees else None
        state = cls(trees["count"], trees["square_avg"], trees["grad_avg"], momentum)
        return jax.device_put(state) if device is None else state.to_device(device)


jax.export.register_namedtuple_serialization(RmsPropState, serialized_name="jaxops.RmsPropState")
jax.export.register_namedtuple_serialization(
    RmsPropMomentumState, serialized_name="jaxops.RmsPropMomentumState"
)


def _to_host(tree: Tree) -> Tree:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree)):
        raise TypeError("to_record needs the values of the state; call it outside jax.jit")
    tree = jax.tree.map(np.asarray, jax.device_get(tree))
    return tree
