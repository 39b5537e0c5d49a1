"""Back ends: each knows its name, where it runs, and why not."""

import abc
import os

from jaxops._src import checks
from jaxops._src.backend.target import Target

_KERNEL_BACKENDS = ("cuda", "native", "pallas")


class Backend:
    """A way to run ops, which users name with `implementation=`. Plain JAX runs everywhere."""

    name = "xla"
    runs_on_shards = False  # whether a sharded `jit` can give each device its own kernel

    def unavailable(self, target: Target) -> str | None:
        """Why nothing can run on this back end for the target, or None."""
        return None

    def only_by_name(self, target: Target) -> str | None:
        """Why `implementation=None` should pass over it although it would run, or None."""
        return None

    def retired(self, target: Target) -> str | None:
        """Why its name now means the same as None for the target, or None."""
        return None


class KernelBackend(Backend, abc.ABC):
    """A back end whose kernels are opaque to XLA, which can neither split nor export them."""

    @abc.abstractmethod
    def absent(self, target: Target) -> str | None:
        """Why the kernels cannot run on one device of the target, or None."""

    def unavailable(self, target: Target) -> str | None:
        if target.exporting:
            return "jax.export cannot carry its kernel"
        return self.absent(target)

    def prepare(self, target: Target) -> None:
        """Registers with XLA what the kernels need in order to run.

        Under a sharded `jit` they are traced during compilation, which a program from the
        persistent cache skips. So this cannot wait until they are traced.
        """

    def only_by_name(self, target: Target) -> str | None:
        return "JAXOPS_DISABLE names it" if self.disabled else None

    @property
    def disabled(self) -> bool:
        """Whether `JAXOPS_DISABLE` lists it."""
        names = os.environ.get("JAXOPS_DISABLE", "").lower().replace(",", " ").split()
        for name in names:
            checks.check_choice("each name in JAXOPS_DISABLE", name, _KERNEL_BACKENDS)
        return self.name in names


XLA = Backend()
