"""The config in protobuf's wire format."""

import math
from typing import Any

from jaxops._src.conv.cudnn import schema, wire_records
from jaxops._src.conv.cudnn.schema import Fields

_DOUBLES = ("conv_result_scale", "side_input_scale", "leakyrelu_alpha")
_OPTIONAL = ("reordered_int8_nchw_vect", "serialized_graph")


def encode(fields: Fields, *, legacy: bool, keep_algorithm: bool) -> bytes:
    """Encodes a config. `keep_algorithm` writes its `algorithm` message even if that is empty."""
    message = schema.new_message("Config")
    message.MergeFromString(fields["unknown_fields"])
    if fields["activation_mode"]:
        message.activation_mode = int(fields["activation_mode"])
    for name in _DOUBLES:
        # proto3 leaves out a double only if all its bits are 0, so it writes -0.0.
        if fields[name] or math.copysign(1, fields[name]) < 0:
            setattr(message, name, fields[name])
    if legacy:
        if message.HasField("algorithm"):
            raise ValueError(
                "schema='legacy' has no place for the algorithm's unknown_fields; use "
                "schema='current', or drop them with dataclasses.replace(config, "
                "unknown_fields=b'')"
            )
        message.ClearField("leakyrelu_alpha")
        for name in ("algorithm", "tensor_ops_enabled"):
            if fields[name]:
                setattr(message, f"legacy_{name}", fields[name])
    else:
        schema.write_algorithm(fields, message.algorithm)
        if keep_algorithm:
            message.algorithm.SetInParent()
        for name in _OPTIONAL:
            if fields[name] is not None:
                setattr(message, name, fields[name])
    return message.SerializeToString()


def with_length(data: bytes) -> bytes:
    """Puts the length of `data` before it, as a varint."""
    length = schema.new_message("UInt64Value")
    length.value = len(data)
    return length.SerializeToString()[1:] + data  # without the one-byte tag


def decode(data: Any, *, length_delimited: bool = False, base: bytes = b"") -> tuple[Fields, bool]:
    """Decodes either schema over `base`; returns the fields and whether `algorithm` was there."""
    from google.protobuf.message import DecodeError

    if not isinstance(data, bytes | bytearray | memoryview):
        hint = "; read text with from_json" if isinstance(data, str) else ""
        raise TypeError(f"data must be bytes, got {type(data).__name__}{hint}")
    data = bytes(data)
    start = _after_length(data) if length_delimited else 0
    try:
        current = _upgrade(data, start)
    except ValueError as error:
        raise ValueError(f"{error}{'' if length_delimited else _hint(data)}") from None
    message = schema.new_message("Config")
    try:
        message.MergeFromString(base + current)
    except DecodeError as error:  # some back ends refuse tags and lengths padded with zeros
        raise wire_records.error(start, str(error)) from None

    fields = schema.read_algorithm(message.algorithm)
    fields |= {name: getattr(message, name) for name in ("activation_mode", *_DOUBLES)}
    fields |= {name: getattr(message, name) for name in _OPTIONAL if message.HasField(name)}
    has_algorithm = message.HasField("algorithm")
    _clear_known(message)
    return fields | {"unknown_fields": message.SerializeToString()}, has_algorithm


def _after_length(data: bytes) -> int:
    length, start = wire_records.read_varint(data, 0, len(data))
    if length != len(data) - start:
        raise wire_records.error(
            min(start + length, len(data)),
            f"the prefix announces {length} bytes but {len(data) - start} follow; pass exactly "
            "one message, and length_delimited=True only if its length comes first",
        )
    return start


def _upgrade(data: bytes, start: int) -> bytes:
    """Checks `data` and moves legacy fields into `algorithm`, so that the last value wins."""
    current = bytearray()
    for record in wire_records.records(data, start, len(data), "Config"):
        if record.number > 2:
            current += data[record.start : record.end]
            continue
        message = schema.new_message("Config")
        if record.number == 1:
            message.algorithm.algo_id = record.value - (record.value >> 63 << 64)
        else:
            message.algorithm.math_type = min(record.value, 1)
        current += message.SerializeToString()
    return bytes(current)


def _hint(data: bytes) -> str:
    if data[:80].lstrip().startswith((b"{", b'"{')):
        return ". It looks like JSON: use from_json"
    try:
        _after_length(data)
    except ValueError:
        return ""
    return ". It seems to start with its length: pass length_delimited=True"


def _clear_known(message: Any) -> None:
    """Leaves only the unknown fields, each inside the message that held it."""
    for field, value in message.ListFields():
        if field.name in ("algorithm", "workspace_size"):
            _clear_known(value)
            if value.ByteSize():
                continue
        message.ClearField(field.name)
