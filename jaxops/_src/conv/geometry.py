"""The sizes of a convolution, and how padding arguments resolve to them."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax

from jaxops._src import checks

_PADDINGS = ("SAME", "SAME_LOWER", "VALID", "CAUSAL")


class Dim(NamedTuple):
    """One spatial dimension. Output `o` reads input `o * stride + tap * dilation - low`."""

    size: int
    window: int
    stride: int = 1
    dilation: int = 1
    low: int = 0
    high: int = 0  # negative padding crops

    @property
    def span(self) -> int:
        """The extent of the dilated window."""
        return (self.window - 1) * self.dilation + 1

    @property
    def out(self) -> int:
        """The number of outputs."""
        count = (self.size + self.low + self.high - self.span) // self.stride + 1
        return max(count, 0) if isinstance(count, int) else count

    @property
    def reach(self) -> int:
        """The extent of the padded input that the windows cover."""
        return (self.out - 1) * self.stride + self.span

    @property
    def exact_high(self) -> int:
        """The high padding that the last window just reaches."""
        return self.reach - self.size - self.low


@dataclasses.dataclass(frozen=True)
class Geometry:
    """A forward convolution, from an *image* to *features*. Its transpose has the same one."""

    dims: tuple[Dim, ...]
    groups: int = 1

    def each(self, field: str) -> tuple[int, ...]:
        """One field of every dimension."""
        return tuple(getattr(dim, field) for dim in self.dims)

    @property
    def taps(self) -> int:
        """The number of positions in the window."""
        return math.prod(self.each("window"))

    @property
    def padding(self) -> tuple[tuple[int, int], ...]:
        """`(low, high)` for each dimension."""
        return tuple((dim.low, dim.high) for dim in self.dims)

    @property
    def adjoint(self) -> "Geometry":
        """The transpose, as a convolution over the features with zeros for the stride between."""
        dims = (
            dim._replace(
                size=(dim.out - 1) * dim.stride + 1,
                stride=1,
                low=dim.span - 1 - dim.low,
                high=dim.span - 1 - dim.exact_high,
            )
            for dim in self.dims
        )
        return Geometry(tuple(dims), self.groups)


def resolve(
    sizes: tuple[int, ...], window: tuple[int, ...], options: dict[str, Any], transposed: bool
) -> tuple[Dim, ...]:
    """The dimensions, from the spatial shape of `x` and the caller's options."""
    rank, padding = len(sizes), options["padding"]
    strides, dilations, extras = (
        [checks.as_int(name, each, least) for each in _per_dim(name, options[name], rank)]
        for name, least in (("stride", 1), ("dilation", 1), ("output_padding", 0))
    )
    if isinstance(padding, str):
        pads: list[Any] = [as_padding_name(padding)] * rank
    else:
        pads = [as_padding_pair(each) for each in _per_dim("padding", padding, rank)]
    dims = map(Dim, sizes, window, strides, dilations)
    return tuple(map(_transposed, dims, pads, extras) if transposed else map(_forward, dims, pads))


def _forward(dim: Dim, pad: Any) -> Dim:
    dim = _padded(dim, pad)
    if dim.out == 0 and dim.size != 0:
        raise ValueError(
            f"kernel spans {dim.span} positions with its dilation, but x has only "
            f"{dim.size + dim.low + dim.high} with its padding; add padding or use 'SAME'"
        )
    return dim


def _transposed(dim: Dim, pad: Any, extra: int) -> Dim:
    count = dim.size
    if pad in ("SAME", "SAME_LOWER"):
        if extra:
            raise ValueError(
                f"output_padding must be 0 with padding={pad!r}, which fixes the output at "
                "size * stride; give the padding as numbers instead"
            )
        return _padded(dim._replace(size=count * dim.stride), pad)
    if extra >= max(dim.stride, dim.dilation):
        raise ValueError(
            f"output_padding must be less than stride ({dim.stride}) or dilation "
            f"({dim.dilation}), got {extra}"
        )
    dim = _padded(dim, pad)
    if count == 0:
        return dim._replace(low=0, high=0)
    size = (count - 1) * dim.stride + dim.span - dim.low - dim.high + extra
    if isinstance(size, int) and size < 1:
        raise ValueError(f"padding {(dim.low, dim.high)} crops the whole output; use less")
    return dim._replace(size=size, high=dim.high - (extra if extra >= dim.stride else 0))


def _padded(dim: Dim, pad: Any) -> Dim:
    if pad in ("SAME", "SAME_LOWER"):
        reach = (-(-dim.size // dim.stride) - 1) * dim.stride + dim.span
        total = jax.core.max_dim(reach - dim.size, 0)
        low = total // 2 if pad == "SAME" else total - total // 2
        pad = (low, total - low)
    elif isinstance(pad, str):
        pad = (dim.span - 1 if pad == "CAUSAL" else 0, 0)
    return dim._replace(low=pad[0], high=pad[1])


def _per_dim(name: str, value: Any, rank: int) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") and not _is_traced(value) else value
    if not isinstance(value, tuple | list):
        return [value] * rank
    if len(value) != rank:
        hint = "; one (low, high) pair is written [(low, high)]" if name == "padding" else ""
        raise ValueError(
            f"{name} must have one entry per spatial dimension ({rank}), got {value!r}{hint}"
        )
    return list(value)


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def as_padding_name(value: str) -> str:
    """A named padding, in upper case."""
    checks.check_choice("padding (if not numbers)", value.upper(), _PADDINGS)
    return value.upper()


def as_padding_pair(value: Any) -> tuple[int, int]:
    """One dimension's `(low, high)`, from an integer or a pair."""
    pair = value if isinstance(value, tuple | list) else (value, value)
    if len(pair) != 2:
        raise ValueError(f"padding entries must be integers or (low, high) pairs, got {value!r}")
    return checks.as_int("padding", pair[0], 0), checks.as_int("padding", pair[1], 0)
