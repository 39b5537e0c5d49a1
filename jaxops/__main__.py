"""`python -m jaxops`: what is installed, and whether the native library is in use."""

import importlib.metadata
import platform

import jax

import jaxops
from jaxops._src.cpu import library


def describe() -> str:
    """Versions, devices, and the instruction set in use or why there is none."""
    native = library.load()
    status = native.isa or f'absent, so every op runs on "xla": {native.absent}'
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("jax", "jaxlib", "optax"))
    devices = jax.devices()
    return (
        f"jaxops {jaxops.__version__}, {', '.join(versions)}, Python {platform.python_version()}\n"
        f"devices: {len(devices)} x {devices[0].device_kind} ({platform.machine()})\n"
        f"native: {status}"
    )


if __name__ == "__main__":
    print(describe())
