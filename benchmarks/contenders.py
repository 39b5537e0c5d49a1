"""What gets timed: one framework's way to do one job."""

import dataclasses
import functools
import importlib
import importlib.util
import time
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

import jax
import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

Result = TypeVar("Result")
Array = np.ndarray | jax.Array
ArrayFunction = Callable[..., jax.Array]
ToTensor = Callable[[Array], "Tensor"]


@dataclasses.dataclass
class Contender(Generic[Result]):
    run: Callable[[], Result]  # returns once the work is done
    arrays: Callable[[Result], Sequence[Array]]  # in the layout that the job compares
    scratch_bytes: int | None = None
    compile_seconds: float | None = None


Builder = Callable[[], Contender | None]


@dataclasses.dataclass
class Job:
    """Ways to do the same work, built on demand. A builder returns None if it cannot run here."""

    mode: str
    builders: dict[str, Builder]
    rivals: tuple[str, ...]  # jaxops is measured against the fastest of these
    flops: float = 0
    bytes_moved: float = 0
    tolerance: float = 1e-4  # of the difference's norm, relative to the result's


class Shape(Protocol):
    """One size of problem, with a job for each pass that is timed."""

    def jobs(self) -> list[Job]: ...


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def optional(name: str) -> ModuleType | None:
    """A peer's module, or None if it is not installed."""
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def random(seed: int, *shape: int, scale: float = 1.0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(scale)


def from_jax(
    fun: Callable[..., Result],
    *args: object,
    arrays: Callable[[Result], Sequence[Array]] = jax.tree.leaves,
) -> Contender:
    args = jax.block_until_ready(jax.device_put(args))
    jitted, start = jax.jit(fun), time.perf_counter()
    compiled = jitted.lower(*args).compile()
    seconds, memory = time.perf_counter() - start, compiled.memory_analysis()
    scratch = memory and memory.temp_size_in_bytes
    return Contender(lambda: jax.block_until_ready(compiled(*args)), arrays, scratch, seconds)


def with_gradients(fun: ArrayFunction) -> Callable[..., tuple[jax.Array, tuple[object, ...]]]:
    """`(cotangent, *args) -> (fun(*args), the gradients of all args)`."""

    def train(cotangent: jax.Array, *args: object) -> tuple[jax.Array, tuple[object, ...]]:
        y, pullback = jax.vjp(fun, *args)
        return y, pullback(cotangent)

    return train


def needs_torch(build: Callable[..., Contender | None]) -> Callable[..., Contender | None]:
    """Passes `torch` and a function that makes its tensors, if it can use JAX's kind of device."""

    @functools.wraps(build)
    def guarded(*args: object) -> Contender | None:
        torch = optional("torch")
        if torch is None or not (on_cpu() or torch.cuda.is_available()):
            return None
        torch.backends.cudnn.benchmark = True
        device = "cpu" if on_cpu() else "cuda"

        def tensor(array: Array) -> "Tensor":
            array = np.asarray(array)
            if array.dtype == "bfloat16":  # which PyTorch cannot read from NumPy
                return torch.tensor(array.astype(np.float32), device=device).bfloat16()
            return torch.tensor(array, device=device)

        return build(torch, tensor, *args)

    return guarded


def from_torch(
    torch: ModuleType,
    fun: Callable[[], Result],
    arrays: Callable[[Result], Sequence["Tensor"]] = list,
) -> Contender:
    def run() -> Result:
        result = fun()
        if not on_cpu():
            torch.cuda.synchronize()
        return result

    return Contender(
        run, lambda result: [each.detach().float().cpu().numpy() for each in arrays(result)]
    )
