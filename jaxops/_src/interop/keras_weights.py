"""Keras's weight lists, whose shapes are all that is known of the layers they came from."""

from collections.abc import Sequence
from typing import TypeGuard

import numpy as np

from jaxops._src import checks
from jaxops._src.interop import arrays, cells

_Group = list[tuple[str, arrays.Array]]  # the arrays of one call to get_weights(), with names


def to_cell(
    name: str, weights: Sequence[arrays.Array], activation: str, reset_after: bool | None
) -> cells.Cell:
    """Converts `[kernel, recurrent_kernel]` or `[kernel, recurrent_kernel, bias]`."""
    kernel, recurrent, *bias = weights
    hidden, width = recurrent.shape
    kind = cells.kind_of(f"the recurrent kernel of {name}", width, hidden, "activation", activation)
    if reset_after is not None and kind != "gru":
        raise ValueError(f"reset_after is for a GRU, but {name} has cell {kind!r}; remove it")
    if bias and bias[0].shape == (2 * width,):
        kernel, recurrent = _from_cudnn(kernel, hidden), _from_cudnn(recurrent, hidden)
        bias = [bias[0].reshape(2, width)]
    found = {"input_kernel": kernel, "recurrent_kernel": recurrent}
    if bias:
        # Two rows are an input bias and a recurrent one, which a GRU has only with `reset_after`.
        double = bias[0].ndim == 2
        if kind == "gru" and reset_after not in (None, double):
            raise ValueError(
                f"reset_after={reset_after}, but the bias of {name} has shape {bias[0].shape}, "
                "which means the opposite; remove reset_after"
            )
        reset_after = double or kind != "gru"
        found["input_bias"] = bias[0][0] if double else bias[0]
        if double:
            found["recurrent_bias"] = bias[0][1]
    if kind == "gru":
        found = {key: arrays.reorder_gates(array, kind, "zrn") for key, array in found.items()}
    return cells.Cell(name, kind, found, reset_after is not False)


def to_layers(
    weights: Sequence[object],
    *,
    activation: str = "tanh",
    reset_after: bool | None = None,
    go_backwards: bool = False,
    bidirectional: bool | None = None,
) -> list[cells.Layer]:
    """Converts one list of arrays, or a list of them, if the shapes allow just one reading."""
    checks.check_choice("activation", activation, ("tanh", "relu"))
    if go_backwards and bidirectional:
        raise ValueError("bidirectional=True already runs backwards too; remove go_backwards")
    groups = _groups(weights)
    if go_backwards:
        bidirectional = False
    # A reading is a guess at how many arrays a cell has (3 with a bias), and how many directions.
    counts = (1, 2) if bidirectional is None else (1 + bidirectional,)
    readings = [(each, count) for each in (2, 3) for count in counts if _fits(groups, each, count)]
    flat = [pair for group in groups for pair in group]
    shapes = [array.shape for _, array in flat]
    if not readings:
        raise ValueError(
            f"layers has arrays of shapes {shapes}, which are not a kernel [in, G*H], a recurrent "
            "kernel [H, G*H] and an optional bias for each layer and direction of one network "
            f"(bidirectional={bidirectional}); pass only recurrent layers, and convert those of "
            "different types or sizes one at a time"
        )
    if len(readings) > 1:
        raise ValueError(
            f"layers has arrays of shapes {shapes}, which fit more than one network; pass "
            "bidirectional=True or False, or one list per layer, or the layers themselves"
        )
    ((per_cell, count),) = readings
    found = [
        to_cell(flat[at][0], [a for _, a in flat[at : at + per_cell]], activation, reset_after)
        for at in range(0, len(flat), per_cell)
    ]
    directions = ("reverse",) if go_backwards else ("forward", "reverse")[:count]
    return [
        dict(zip(directions, found[at : at + count], strict=True))
        for at in range(0, len(found), count)
    ]


def _from_cudnn(matrix: arrays.Array, hidden: int) -> arrays.Array:
    """`CuDNNLSTM` and `CuDNNGRU` fill each gate's `[in, H]` block with its `[H, in]` matrix."""
    gates = (matrix[:, at : at + hidden] for at in range(0, matrix.shape[1], hidden))
    return arrays.concatenate([gate.reshape(hidden, -1).T for gate in gates])


def _groups(weights: Sequence[object]) -> list[_Group]:
    def read(name: str, group: Sequence[object]) -> _Group:
        names = [f"{name}[{index}]" for index in range(len(group))]
        return [(each, arrays.read(each, array)) for each, array in zip(names, group, strict=True)]

    def is_group(item: object) -> TypeGuard[Sequence[object]]:
        """A group starts with a matrix, whereas a matrix written as lists starts with a row."""
        return isinstance(item, list | tuple) and (not item or np.ndim(item[0]) == 2)

    groups = [item for item in weights if is_group(item)]
    if weights and len(groups) == len(weights):
        return [read(f"layers[{index}]", group) for index, group in enumerate(groups)]
    return [read("layers", weights)]


def _fits(groups: list[_Group], per_cell: int, count: int) -> bool:
    """Whether these are whole layers of `count` directions with `per_cell` arrays each."""
    if any(not group or len(group) % (per_cell * count) for group in groups):
        return False
    shapes = [array.shape for group in groups for _, array in group]
    if len(shapes[0]) != 2 or len(shapes[1]) != 2:
        return False
    (features, _), (hidden, width) = shapes[:2]
    is_double = per_cell == 3 and width == 3 * hidden and len(shapes[2]) == 2
    is_cudnn = per_cell == 3 and width in (3 * hidden, 4 * hidden) and shapes[2] == (2 * width,)
    bias = (2, width) if is_double else (2 * width,) if is_cudnn else (width,)
    rest = [(hidden, width), bias][: per_cell - 1]
    later = len(shapes) // (per_cell * count) - 1
    first = [(features, width), *rest] * count
    return shapes == first + [(count * hidden, width), *rest] * count * later
