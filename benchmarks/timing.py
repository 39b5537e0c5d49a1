"""Checking that contenders agree, and timing them in turns."""

import statistics
import time
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import contenders
from benchmarks.contenders import Contender, Job, ToTensor
from benchmarks.records import Figures

_PAUSE = 0.08  # seconds: the last contender's threads keep spinning for a while
_TURN = 0.06  # seconds of calls in one turn
_SLOW = 1.0  # seconds: a contender this slow gets one turn, of one call
_TF32 = 3e-2  # the tolerance on accelerators, whose default products keep 10 bits or fewer


def measure(job: Job, rounds: int, only: set[str] | None) -> dict[str, Figures]:
    """Each contender's median time, and its median ratio to jaxops' time in the same round."""
    asked = [name for name in job.builders if not only or {name, name.split()[0]} & only]
    built = {name: job.builders[name]() for name in asked}
    field = {name: each for name, each in built.items() if each}
    first = _check_agreement(field, job.tolerance if contenders.on_cpu() else _TF32)
    turns: dict[str, list[float]] = {name: [] for name in field}
    for _ in range(rounds):
        for name, contender in field.items():
            if first[name] < _SLOW or name in ("jaxops", *job.rivals) or not turns[name]:
                turns[name].append(_turn(contender))
    return {
        name: {
            "seconds": statistics.median(times),
            "ratio": statistics.median(
                t / ours for t, ours in zip(times, turns["jaxops"], strict=False)
            ),
            "scratch_bytes": field[name].scratch_bytes,
            "compile_seconds": field[name].compile_seconds,
        }
        for name, times in turns.items()
    }


def ceilings() -> dict[str, float]:
    """FLOP/s of the faster matrix product, and bytes/s of an in-place pass over memory."""
    side, size = 2048 if contenders.on_cpu() else 8192, 2**26
    matrix = contenders.random(0, side, side)
    products = [contenders.from_jax(jnp.matmul, matrix, matrix), _torch_product(matrix)]
    held, add = [jnp.zeros(size)], jax.jit(lambda array: array + 1, donate_argnums=0)

    def stream() -> None:
        held[0] = add(held[0]).block_until_ready()

    return {
        "flops": 2 * side**3 / min(_turn(each) for each in products * 5 if each),
        "bytes": 8 * size / min(_turn(Contender(stream, list)) for _ in range(5)),
    }


@contenders.needs_torch
def _torch_product(torch: ModuleType, tensor: ToTensor, matrix: np.ndarray) -> Contender:
    operand = tensor(matrix)
    return contenders.from_torch(torch, lambda: operand @ operand)


def _check_agreement(field: dict[str, Contender], tolerance: float) -> dict[str, float]:
    """Raises unless all results match jaxops'. Returns how long each first call took."""
    seconds, expected = {}, None
    for name, contender in field.items():
        start = time.perf_counter()
        result = contender.run()
        seconds[name] = time.perf_counter() - start
        arrays = [np.array(each, np.float32) for each in contender.arrays(result)]
        expected = expected or arrays
        for index, (got, want) in enumerate(zip(arrays, expected, strict=True)):
            error = np.linalg.norm((got - want).ravel()) / np.linalg.norm(want.ravel())
            if not error <= tolerance:
                raise AssertionError(f"{name} and jaxops differ by {error:.1e} in result {index}")
    return seconds


def _turn(contender: Contender) -> float:
    """The best of a few calls."""
    time.sleep(_PAUSE)
    times: list[float] = []
    while sum(times) < _TURN or (len(times) < 3 and sum(times) < _SLOW / 2):
        start = time.perf_counter()
        contender.run()
        times.append(time.perf_counter() - start)
    return min(times)
