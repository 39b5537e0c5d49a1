"""The attributes that the converters read from Keras's layers and Flax's modules.

Neither framework is imported, so their classes are recognised by name (`cells.stock_class`). No
class has all of a protocol's attributes: the comments say which have which. Options that may be
absent are read with `getattr`, and are not listed.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol


class KerasVariable(Protocol):
    """A weight. `arrays.read` takes its values."""

    name: str


class KerasLayer(Protocol):
    """A layer or a cell of Keras 3."""

    name: str
    built: bool
    weights: Sequence[KerasVariable]
    # Sequential
    layers: Sequence["KerasLayer"]
    # Bidirectional
    forward_layer: "KerasLayer"
    backward_layer: "KerasLayer"
    merge_mode: str | None
    # RNN, and its subclasses LSTM, GRU and SimpleRNN
    cell: "KerasLayer"
    go_backwards: bool
    # StackedRNNCells
    cells: Sequence["KerasLayer"]
    # The other cells
    kernel: KerasVariable
    recurrent_kernel: KerasVariable
    bias: KerasVariable
    use_bias: bool
    recurrent_dropout: float


class FlaxModule(Protocol):
    """A module of linen or of nnx."""

    # Any linen module. Its scope is None unless it is bound to its variables.
    scope: object
    variables: Mapping[str, object]
    # Sequential
    layers: Sequence[object]
    # Bidirectional
    forward_rnn: "FlaxModule"
    backward_rnn: "FlaxModule"
    merge_fn: object
    # RNN
    cell: "FlaxModule"
    keep_order: bool
