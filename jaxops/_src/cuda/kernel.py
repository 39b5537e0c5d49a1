"""A CUDA kernel, specialised to one call, and its launch from JAX."""

import dataclasses
import functools
import hashlib
import threading
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src.backend.target import Target
from jaxops._src.cpu import library
from jaxops._src.cuda import emulation, nvrtc, translate

TYPES = {"float32": 0, "bfloat16": 1, "float16": 2}  # kFloat32 and the rest in device.h
_REGISTERING = threading.Lock()  # `functools.cache` alone would let two threads both register


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One launch. Only numbers and names of our own go into its source, never a user's text.

    Attributes:
        name: For profilers and errors.
        file: In kernels/. It defines `extern "C" __global__ void KERNEL(...)`, whose parameters
            are a pointer to each argument and then to each result, singly or in one struct.
        constants: Each becomes a `constexpr` of that name, or for a tuple a function of the index.
        grid: Blocks along up to three axes.
        threads: Per block, in whole warps. The file sees it as `kThreads`.
        shared_bytes: Per block.
        together: Whether blocks that differ only in x wait for each other. There may then be no
            more blocks than the GPU has processors.
        fills: Whether the launcher first sets every bit of the first result. XLA cannot be asked
            to: it promises neither to keep a NaN's bits, nor to honour an alias.
        functions: C++ from `translate`, for the file to call.
    """

    name: str
    file: str
    constants: Mapping[str, float | tuple[int, ...]]
    grid: tuple[int, ...]
    threads: int
    shared_bytes: int = 0
    together: bool = False
    functions: str = ""
    fills: bool = False

    @property
    def symbol(self) -> str:
        """The name of the compiled function."""
        return f"jaxops_{self.name}"

    @property
    def source(self) -> str:
        """The text that is compiled."""
        constants = {**self.constants, "kThreads": self.threads}
        lines = ['#include "functions.h"', f"#define KERNEL {self.symbol}"]
        lines += [_definition(name, value) for name, value in constants.items()]
        return "\n".join([*lines, self.functions, f'#include "{self.file}"', ""])


def launch(
    kernel: Kernel,
    target: Target,
    arguments: Sequence[jax.Array | None],
    results: Sequence[jax.ShapeDtypeStruct | None],
    aliases: Mapping[int, int] | None = None,
    vmap_method: str = "sequential",
) -> list[jax.Array]:
    """Compiles the kernel for the target, and returns its results.

    None stands for a buffer that the kernel does not touch. `aliases` maps an argument's index
    to that of a result which may share its memory. The kernel must still read the one and write
    all of the other.
    """
    assert target.gpu
    register(target.platform)
    if target.platform == "cpu":
        image = emulation.build(kernel.source, kernel.symbol, target.gpu)
    else:
        image = nvrtc.build(kernel.source, target.gpu.capability).cubin
    # The launcher loads each kernel once, and finds it again by this key.
    digest = hashlib.sha256(b"%d %b" % (kernel.shared_bytes, image)).digest()
    x, y, z = map(np.int64, (*kernel.grid, 1, 1)[:3])
    unused = jax.ShapeDtypeStruct((0,), jnp.float32)
    filled = results[0] if kernel.fills and results[0] is not None else unused
    call = jax.ffi.ffi_call(
        "jaxops_cuda",
        [unused if each is None else each for each in results],
        input_output_aliases=dict(aliases or {}),
        vmap_method=vmap_method,
    )
    # An argument that is None still needs a buffer. Passing another of the arguments again costs
    # nothing, whereas making an empty array might cost a launch.
    spare = next(a for i, a in enumerate(arguments) if a is not None and i not in (aliases or ()))
    found = call(
        *(spare if each is None else each for each in arguments),
        name=kernel.symbol,
        # The cubin travels in the program, so one from JAX's persistent cache runs anywhere.
        image=np.frombuffer(image, np.uint8),
        key=np.frombuffer(digest, np.int64)[0],
        blocks_x=x,
        blocks_y=y,
        blocks_z=z,
        threads=np.int64(kernel.threads),
        shared_bytes=np.int64(kernel.shared_bytes),
        words_to_fill=np.int64(filled.size * filled.dtype.itemsize // 4),
        together=bool(kernel.together),
    )
    return list(found)


def register(platform: str) -> None:
    """Gives XLA the handler that launches kernels: the emulator's for "cpu"."""
    with _REGISTERING:
        _register(platform)


def lacks_dtype(*dtypes: np.dtype) -> str | None:
    """For `Implementation.lacks`: objects to a dtype that the kernels cannot read."""
    other = next((each for each in dtypes if each.name not in TYPES), None)
    return None if other is None else f"{other} (it has float32, bfloat16 and float16)"


def _definition(name: str, value: float | tuple[int, ...]) -> str:
    """A constant, in C++."""
    if isinstance(value, tuple):  # not an array, which device code could not index
        cases = "".join(f"i == {at} ? {int(each)} : " for at, each in enumerate(value))
        return f"constexpr auto {name}(int i) {{ return {cases}0; }}"
    return f"constexpr auto {name} = {translate.literal(value)};"


@functools.cache
def _register(platform: str) -> None:
    handle = library.handle()
    if platform == "cpu":
        emulation.install_driver()
        handler = jax.ffi.pycapsule(handle.jaxops_cuda_emulated)
        jax.ffi.register_ffi_target("jaxops_cuda", handler, "cpu")
    else:
        stages = {"initialize": handle.jaxops_cuda_preload, "execute": handle.jaxops_cuda}
        bundle = {stage: jax.ffi.pycapsule(each) for stage, each in stages.items()}
        jax.ffi.register_ffi_target("jaxops_cuda", bundle, "CUDA")
