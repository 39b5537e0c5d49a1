"""`rnn`: a whole recurrent network in one call."""

from typing import Any

import jax
from jax.typing import ArrayLike

from jaxops._src.rnn import run
from jaxops._src.rnn.arguments import Inputs, RnnState, check_call
from jaxops._src.rnn.config import RnnConfig
from jaxops._src.rnn.params import Params


def rnn(
    config: RnnConfig,
    params: Params,
    x: ArrayLike,
    state: RnnState | None = None,
    *,
    lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    time_major: bool = False,
    dropout_key: jax.Array | None = None,
    precision: jax.lax.Precision | str | None = None,
    implementation: str | None = None,
) -> tuple[jax.Array, RnnState]:
    """Runs a recurrent network over a batch of sequences. `RnnConfig` has the equations.

    Args:
        config: The architecture.
        params: From `init_rnn` or `jaxops.interop`.
        x: `[B, T, I]`, or `[T, B, I]` with `time_major`.
        state: The initial `RnnState(h, c)`; zeros by default.
        lengths: `[B]` integers, clipped to `[0, T]`. Past its length a row's input is never
            used and its output is 0. A reverse pass starts at the row's own end.
        resets: Booleans laid out like the first two axes of `x`. True zeroes the state between
            steps `t - 1` and `t`, in either direction, and no gradient crosses there.
        time_major: Whether time is the first axis of `x`, `y` and `resets`.
        dropout_key: Turns on `config.dropout`, between layers.
        precision: Of the matrix products, in both passes.
        implementation: None for the fastest, or `"reference"`, `"xla"`, `"native"`, `"cuda"`
            or `"pallas"`.

    Returns:
        `y`, shaped like `x` with `config.output_size` features, and the final state. `y` has
        the common dtype of `x` and `params`. The state keeps the dtypes it was given in; by
        default `h` is like `y`, and `c` at least float32.

    Example:
        >>> config = jaxops.RnnConfig("lstm", 8, 16, bidirectional=True)
        >>> params = jaxops.init_rnn(jax.random.key(0), config)
        >>> y, state = jaxops.rnn(config, params, jnp.ones((2, 5, 8)), lengths=[5, 3])
        >>> y.shape, state.h.shape
        ((2, 5, 32), (2, 2, 16))
    """
    given: Any = (params, x, state, lengths, resets, dropout_key)
    spec, inputs = check_call(config, Inputs(*given), time_major, precision, implementation)
    y, final, _ = run.network(spec, implementation, False, inputs)
    return y, final
