"""Small calls of recurrent networks, for tests/cases.py."""

import jaxops
from tests.rnn.oracle import random_case
from tests.support import Case


def _rnn(config):
    def run(params, x, lengths, implementation=None):
        y, state = jaxops.rnn(config, params, x, lengths=lengths, implementation=implementation)
        return y + state.h[-1][:, None, :1]

    def make(rng, rows):
        params, x, _ = random_case(rng, config, 4, rows)
        return Case(run, params, x, rng.integers(0, 5, rows), ("xla", "native", "cuda"))

    return make


MAKERS = {
    "lstm": _rnn(jaxops.RnnConfig("lstm", 3, 4, bidirectional=True)),
    "gru": _rnn(jaxops.RnnConfig("gru", 3, 4)),
}
