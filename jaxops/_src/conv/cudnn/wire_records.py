"""A walk over the records of an encoded message, to say at which byte it is wrong.

protobuf does the decoding, but its errors have no place, and it files a known field of the wrong
type under the unknown ones, where a scale would then read as 0.
"""

from collections.abc import Iterator
from typing import NamedTuple

from jaxops._src.conv.cudnn import schema
from jaxops._src.conv.cudnn.activation_mode import ActivationMode

_VARINT, _FIXED64, _DELIMITED, _GROUP, _GROUP_END, _FIXED32 = range(6)
_WIRE_TYPES = {"double": _FIXED64, "string": _DELIMITED} | dict.fromkeys(
    schema.MESSAGES, _DELIMITED
)
_ENUM_SIZES = {"activation_mode": len(ActivationMode), "math_type": len(schema.MATH_TYPES)}


class Record(NamedTuple):
    """One field as encoded: it spans `data[start:end]`, and `value` is its varint, if any."""

    number: int
    start: int
    end: int
    value: int


def error(position: int, problem: str) -> ValueError:
    """The error for a fault at one byte."""
    return ValueError(f"data is not a valid CudnnConvBackendConfig at byte {position}: {problem}")


def read_varint(data: bytes, start: int, end: int) -> tuple[int, int]:
    """Returns the varint at `start` and the position after it."""
    value = 0
    for index, byte in enumerate(data[start : min(end, start + 10)]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            if value not in schema.UINT64:
                break
            return value, start + index + 1
    if end - start < 10:
        raise error(start, "it ends where a number should be; pass the whole message")
    raise error(start, "a number is longer than 64 bits")


def records(data: bytes, start: int, end: int, message: str) -> Iterator[Record]:
    """Yields the fields of the message in `data[start:end]`, checked to their full depth."""
    while start < end:
        record = _record(data, start, end, schema.MESSAGES[message], depth=1)
        yield record
        start = record.end


def _record(
    data: bytes, start: int, end: int, known: dict[int, tuple[str, str]], depth: int
) -> Record:
    tag, position = read_varint(data, start, end)
    number, wire_type = divmod(tag, 8)
    if not 0 < number < 2**29 or wire_type == _GROUP_END or wire_type > _FIXED32:
        raise error(start, f"no field can have number {number} and wire type {wire_type} here")
    name, kind = known.get(number, (f"field {number}", ""))
    if kind and wire_type != (expected := _WIRE_TYPES.get(kind, _VARINT)):
        raise error(start, f"{name} must have wire type {expected}, got {wire_type}")
    if wire_type == _GROUP:
        return Record(number, start, _group_end(data, position, end, number, depth), 0)

    value, size = 0, {_FIXED64: 8, _FIXED32: 4}.get(wire_type, 0)
    if wire_type == _VARINT:
        value, position = read_varint(data, position, end)
    elif wire_type == _DELIMITED:
        size, position = read_varint(data, position, end)
    if size > end - position:
        raise error(
            start, f"{name} needs {size} bytes, {end - position} are left; pass the whole message"
        )
    if name in _ENUM_SIZES and value >= _ENUM_SIZES[name]:
        raise error(start, f"{name} must be from 0 to {_ENUM_SIZES[name] - 1}, got {value}")
    if kind in schema.MESSAGES:
        for _ in records(data, position, position + size, kind):
            pass
    elif kind == "string":
        try:
            data[position : position + size].decode()
        except UnicodeDecodeError as fault:
            raise error(position + fault.start, f"{name} is not UTF-8") from None
    return Record(number, start, position + size, value)


def _group_end(data: bytes, position: int, end: int, number: int, depth: int) -> int:
    if depth > schema.MAX_DEPTH:
        raise error(position, f"nesting is deeper than the limit of {schema.MAX_DEPTH}")
    while True:
        tag, after = read_varint(data, position, end)
        if divmod(tag, 8) == (number, _GROUP_END):
            return after
        position = _record(data, position, end, {}, depth + 1).end
