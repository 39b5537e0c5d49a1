"""The plan for TPUs: weights and state stay in VMEM while blocks of steps stream past."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu

from jaxops._src.rnn.padding import round_up
from jaxops._src.rnn.pallas.plan import Plan
from jaxops._src.rnn.pallas.resident import Resident
from jaxops._src.rnn.spec import LayerSpec

_SUBLANES, _LANES = 8, 128  # the shape of a vector register
# Rows x units x steps in a block. A step moves at most 11 float32 values per unit and blocks are
# double-buffered, so this is 2.75 MiB of the 16 MiB of VMEM that a kernel gets by default.
_BLOCK_UNITS = 2**15


def plan(spec: LayerSpec, steps: int, rows: int, dtype: Any, interpret: Any) -> Plan:
    """Takes as many rows at once as fit, since each step loads all weights into the MXU."""
    width = round_up(spec.config.hidden_size, _LANES)
    most_rows = _BLOCK_UNITS // width // _SUBLANES * _SUBLANES
    rows = round_up(pl.cdiv(rows, pl.cdiv(rows, most_rows)), _SUBLANES)
    return Plan(
        rows=rows,
        steps=min(steps, _BLOCK_UNITS // (rows * width)),
        width=width,
        tile=width,
        # Mosaic has neither float16 nor three-pass products, so both are rounded up.
        dtype=jnp.dtype(jnp.float32) if dtype == jnp.float16 else dtype,
        precision=lax.Precision.HIGHEST if spec.precision == lax.Precision.HIGH else spec.precision,
        product=functools.partial(Resident, preload=False),
        compiler_params=tpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary")
        ),
        interpret=interpret,
    )
