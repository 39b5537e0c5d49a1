"""The config in protobuf's wire format."""

import math

from jaxops._src.conv.cudnn import schema
from jaxops._src.conv.cudnn.schema import Fields, Message


def encode(fields: Fields, *, legacy: bool, keep_algorithm: bool) -> bytes:
    """Encodes a config. `keep_algorithm` writes its `algorithm` message even if that is empty."""
    message = schema.new_message("Config")
    message.MergeFromString(fields["unknown_fields"])
    if fields["activation_mode"]:
        message.activation_mode = int(fields["activation_mode"])
    for name in schema.DOUBLES:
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
        if fields["reordered_int8_nchw_vect"] is not None:
            message.reordered_int8_nchw_vect = fields["reordered_int8_nchw_vect"]
        if fields["serialized_graph"] is not None:
            message.serialized_graph = fields["serialized_graph"].encode()
    return message.SerializeToString()


def with_length(data: bytes) -> bytes:
    """Puts the length of `data` before it, as a varint."""
    length = schema.new_message("UInt64Value")
    length.value = len(data)
    return length.SerializeToString()[1:] + data  # without the one-byte tag


def decode(
    data: bytes, *, length_delimited: bool = False, base: bytes = b""
) -> tuple[Fields, bool]:
    """Decodes either schema over `base`; returns the fields and whether `algorithm` was there."""
    from google.protobuf.message import DecodeError

    if not isinstance(data, bytes | bytearray | memoryview):
        hint = "; read text with from_json" if isinstance(data, str) else ""
        raise TypeError(f"data must be bytes, got {type(data).__name__}{hint}")
    data = _after_length(bytes(data)) if length_delimited else bytes(data)
    given, last, message = map(schema.new_message, ("Config", "Last", "Config"))
    try:
        given.MergeFromString(data)
        last.MergeFromString(data)
    except DecodeError:
        raise _invalid(
            "it is cut off or malformed. Pass one whole message, with length_delimited=True if "
            "its length comes first; for JSON, use from_json"
        ) from None
    legacy_wins = last.WhichOneof("last") != "current"
    for old, new in (("legacy_algorithm", "algo_id"), ("legacy_tensor_ops_enabled", "math_type")):
        if given.HasField(old) and (legacy_wins or not given.algorithm.HasField(new)):
            setattr(given.algorithm, new, int(getattr(given, old)))
    message.MergeFromString(base)
    message.MergeFrom(given)
    fields, has_algorithm = schema.read_config(message), message.HasField("algorithm")
    _keep_only_unknown(message)
    return fields | {"unknown_fields": message.SerializeToString()}, has_algorithm


def _after_length(data: bytes) -> bytes:
    for size in range(1, 11):
        if with_length(data[size:]) == data:
            return data[size:]
    raise _invalid("it does not start with the length of the rest; pass exactly one message")


def _keep_only_unknown(message: Message) -> None:
    """Leaves only the unknown fields, each inside the message that held it."""
    from google.protobuf.unknown_fields import UnknownFieldSet

    # protobuf files a known field with a wrong type or value here, and it would then read as 0.
    known = schema.MESSAGES[message.DESCRIPTOR.name]
    for number in known.keys() & {field.field_number for field in UnknownFieldSet(message)}:
        raise _invalid("{} does not hold a valid {}".format(*known[number]))
    for field, value in message.ListFields():
        if field.name == "tuning_knobs":
            for knob in value:
                _keep_only_unknown(knob)
        elif field.message_type:
            _keep_only_unknown(value)
            if value.ByteSize():
                continue
        message.ClearField(field.name)


def _invalid(problem: str) -> ValueError:
    return ValueError(f"data is not a valid CudnnConvBackendConfig: {problem}")
