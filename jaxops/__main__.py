"""`python -m jaxops`: what is installed, and whether the kernels are in use."""

import argparse
import importlib.metadata
import platform
import sys

import jax

import jaxops
from jaxops._src import selfcheck
from jaxops._src.backend.target import local_target
from jaxops._src.conv import check as conv
from jaxops._src.cpu import library
from jaxops._src.cuda import nvrtc
from jaxops._src.cuda.backend import CUDA
from jaxops._src.losses import check as losses
from jaxops._src.rnn import check as rnn


def describe() -> str:
    """Versions, devices, and for each kind of kernel what is in use or why nothing is."""
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("jax", "jaxlib", "optax"))
    devices = jax.devices()
    return (
        f"jaxops {jaxops.__version__}, {', '.join(versions)}, Python {platform.python_version()}\n"
        f"devices: {len(devices)} x {devices[0].device_kind} ({platform.machine()})\n"
        f"native: {_native_status()}\n"
        f"cuda: {_cuda_status()}"
    )


def check() -> bool:
    """Compares each kernel that runs here with the reference. Returns whether all agree."""
    target = local_target()
    backends = (library.NATIVE, CUDA)
    usable = [each.name for each in backends if not (each.unavailable(target) or each.disabled)]
    if not usable:
        print('nothing to check: every op runs on "xla"')
    return selfcheck.report([*losses.checks(), *conv.checks(), *rnn.checks()], usable)


def _native_status() -> str:
    native = library.load()
    if not native.isa:
        return f'absent, so every op runs on "xla": {native.absent}'
    reason = library.NATIVE.only_by_name(local_target())
    return f"not in use: {reason}" if reason else native.isa


def _cuda_status() -> str:
    target = local_target()
    if reason := CUDA.unavailable(target):
        return f"not in use: {reason}"
    if target.platform == "cpu":
        return 'emulated, for calls with implementation="cuda"'
    if reason := CUDA.only_by_name(target):
        return f"not in use: {reason}"
    assert target.gpu
    compiler = "NVRTC {}.{}".format(*nvrtc.version())
    return f"in use, with {compiler}, for sm_{target.gpu.capability} x {target.gpu.processors}"


def main() -> None:
    """The command line."""
    parser = argparse.ArgumentParser(prog="python -m jaxops", description=describe.__doc__)
    parser.add_argument(
        "--check", action="store_true", help="also test each kernel on this machine"
    )
    options = parser.parse_args()
    print(describe(), flush=True)
    if options.check and not check():
        sys.exit(
            "A kernel is wrong here. Avoid it with JAXOPS_DISABLE=cuda or JAXOPS_DISABLE=native."
        )


if __name__ == "__main__":
    main()
