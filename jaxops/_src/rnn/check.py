"""The recurrent networks that `python -m jaxops --check` runs."""

import functools

import jax

from jaxops._src.rnn.api import rnn
from jaxops._src.rnn.config import RnnConfig
from jaxops._src.rnn.params import init_rnn
from jaxops._src.selfcheck import Check, random


def checks() -> list[Check]:
    """A small call of each kernel."""
    config = RnnConfig("lstm", 8, 24)
    arguments = init_rnn(jax.random.key(0), config), random("float32", 3, 5, 8)
    return [Check("LSTM", ("native",), functools.partial(rnn, config), arguments)]
