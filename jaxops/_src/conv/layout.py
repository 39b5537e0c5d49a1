"""Moving between PyTorch's layout and channels last, which the CPU code works in."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._src.conv.spec import ConvArgs


@dataclasses.dataclass(frozen=True)
class Layout:
    """Converts to channels last (`in`) and back (`out`), if `first`. None passes through."""

    first: bool
    swap: Callable[[jax.Array], jax.Array] | None = None  # [N, A, B] to [N, B, A], faster than XLA

    def data_in(self, array: Any) -> Any:
        """An image or features."""
        return self._rotate(array, 1, 2)

    def data_out(self, array: Any) -> Any:
        """An image or features."""
        return self._rotate(array, 1, -1)

    def kernel_out(self, kernel: Any) -> Any:
        """A kernel."""
        if not self.first or kernel is None:
            return kernel
        return self._rotate(jnp.moveaxis(kernel, -2, 0), 0, -1)

    def args_in(self, args: ConvArgs) -> ConvArgs:
        """All arguments."""
        kernel = jnp.moveaxis(self._rotate(args.kernel, 0, 1), 0, -2) if self.first else args.kernel
        return ConvArgs(self.data_in(args.x), kernel, args.bias, self.data_in(args.side_input))

    def _rotate(self, array: Any, start: int, cut: int) -> Any:
        """Exchanges the axes `[start:cut]` with the axes `[cut:]`."""
        if not self.first or array is None:
            return array
        axes = tuple(range(array.ndim))
        order = axes[:start] + axes[cut:] + axes[start:cut]
        if self.swap is None or array.dtype != jnp.float32:
            return array.transpose(order)
        shape = array.shape
        blocks = array.reshape(*map(math.prod, (shape[:start], shape[start:cut], shape[cut:])))
        return self.swap(blocks).reshape([shape[axis] for axis in order])
