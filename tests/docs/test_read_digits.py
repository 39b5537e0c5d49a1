"""The example's training on the CUDA kernel follows its training on the reference."""

import functools

import jax
import numpy as np
import pytest

import jaxops
from tests.support import cuda_marks

pytestmark = cuda_marks()


def test_first_steps_on_cuda_give_the_reference_losses(monkeypatch):
    pytest.importorskip("sklearn")
    from examples import read_digits

    data, rnn = read_digits.load_digits(), jaxops.rnn

    def losses(implementation):
        monkeypatch.setattr(jaxops, "rnn", functools.partial(rnn, implementation=implementation))
        step = jax.jit(lambda *args: read_digits.train_step.__wrapped__(*args))
        rng = np.random.default_rng(0)
        params = read_digits.init(rng)
        state = read_digits.OPTIMIZER.init(params)
        for _ in range(5):
            batch = read_digits.compose_lines(rng, data.images / 16, data.target, 4)
            params, state, value = step(params, state, batch)
            yield value

    with jax.numpy_rank_promotion("allow"):
        np.testing.assert_allclose(list(losses("cuda")), list(losses("reference")), rtol=1e-3)
