"""Compiling a CUDA kernel for the CPU, where emulator/driver.cc runs it."""

import atexit
import functools
import hashlib
import os
import pathlib
import platform
import shlex
import shutil
import subprocess
import tempfile

from jaxops._src.backend.target import Gpu
from jaxops._src.cuda import cache

_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-w", "-fno-strict-aliasing", "-x", "c++")
# A GPU faults on a misaligned access, which a CPU would let pass.
_KERNEL_FLAGS = ("-Og", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error")


def absent() -> str | None:
    """Why kernels cannot be emulated, or None."""
    if shutil.which(_compiler()[0]):
        return None
    return f"emulating needs a C++ compiler, and {_compiler()[0]!r} was not found; set CXX"


def driver() -> bytes:
    """The path of the stand-in for NVIDIA's driver."""
    return _build('#include "driver.cc"', ("-O2", "-ldl"))


def build(source: str, name: str, gpu: Gpu) -> bytes:
    """What that driver takes in place of a cubin: a path, ended by a zero byte."""
    function = f"{{emulator::run<{name}>, {gpu.processors}, {gpu.shared_memory}}}"
    export = f'extern "C" const emulator::Function emulated_{name} = {function};'
    return _build(f"{source}\n{export}\n", _KERNEL_FLAGS) + b"\0"


@functools.cache
def _build(source: str, flags: tuple[str, ...]) -> bytes:
    path = _scratch() / f"{hashlib.sha256(source.encode()).hexdigest()}.so"
    folders = [f"-I{cache.SOURCES / name}" for name in ("include", "kernels", "emulator")]

    def run_compiler() -> bytes:
        command = [*_compiler(), *_FLAGS, "-", *flags, *folders, "-o", str(path)]
        done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(f"a kernel did not compile for the emulator:\n{done.stderr}")
        return path.read_bytes()

    key = (source, *_compiler(), *_FLAGS, *flags, platform.platform())
    path.write_bytes(cache.cached(key, run_compiler))
    return bytes(path)


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


@functools.cache
def _scratch() -> pathlib.Path:
    folder = tempfile.mkdtemp(prefix="jaxops-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return pathlib.Path(folder)
