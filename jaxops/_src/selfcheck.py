"""`python -m jaxops --check`: each kernel that this machine would use, against the reference."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

# Of the error's norm, relative to the reference's. float32 products may use TF32 on a GPU.
_TOLERANCES = {"float32": 3e-3, "bfloat16": 3e-2, "float16": 5e-3}
_NATIVE_TOLERANCE = 1e-4


@dataclasses.dataclass(frozen=True)
class Check:
    """A call whose results and gradients are compared with those of "reference".

    Attributes:
        name: For the report.
        backends: Those that have a kernel for this call.
        run: `(*arguments, implementation=...) ->` a pytree of floating arrays.
        arguments: Pytrees of floating arrays, the first of which sets the tolerance.
    """

    name: str
    backends: tuple[str, ...]
    run: Callable[..., object]
    arguments: tuple[object, ...]


def random(dtype: DTypeLike, *shape: int, scale: float = 1.0) -> np.ndarray:
    """Normal values that depend only on the shape."""
    return (scale * np.random.default_rng(shape).standard_normal(shape)).astype(dtype)


def report(checks: Sequence[Check], backends: Sequence[str]) -> bool:
    """Prints a line for each check on each of these back ends. Returns whether all passed."""
    passed = True
    for backend in backends:
        for check in (each for each in checks if backend in each.backends):
            dtype = jax.tree.leaves(check.arguments)[0].dtype.name
            tolerance = _NATIVE_TOLERANCE if backend == "native" else _TOLERANCES[dtype]
            try:
                error = _error(check, backend)
                verdict = f"error {error:.1e}, " + ("ok" if error <= tolerance else "MISMATCH")
            except (RuntimeError, ValueError) as failure:
                verdict = f"FAILED: {failure}"
            passed &= verdict.endswith(", ok")
            print(f"{backend}: {check.name}, {dtype}: {verdict}", flush=True)
    return passed


def _error(check: Check, backend: str) -> float:
    """The largest relative error among the results and gradients. NaN if any is."""

    def train(implementation: str, *arguments: object) -> list[jax.Array]:
        run = functools.partial(check.run, implementation=implementation)
        results, pullback = jax.vjp(run, *arguments)
        cotangents = jax.tree.map(lambda y: jnp.asarray(random(y.dtype, *y.shape)), results)
        return jax.tree.leaves((results, pullback(cotangents)))

    compiled = jax.jit(train, static_argnums=0)
    got = compiled(backend, *check.arguments)
    with jax.default_matmul_precision("highest"):
        wanted = compiled("reference", *check.arguments)
    pairs = (
        [np.asarray(each, np.float64) for each in pair] for pair in zip(got, wanted, strict=True)
    )
    return float(np.max([np.linalg.norm(a - b) / (np.linalg.norm(b) or 1) for a, b in pairs]))
