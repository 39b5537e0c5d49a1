"""XLA's messages, described at run time so that no generated code ties users to a protobuf."""

import functools
from typing import Any

from jaxops._src.conv.cudnn.activation_mode import ActivationMode, xla_name

Fields = dict[str, Any]  # The arguments of a CudnnConvBackendConfig.
Message = Any  # Its class is made at run time, so no type checker knows its fields.

INT64 = range(-(2**63), 2**63)
UINT64 = range(2**64)
MATH_TYPES = ("DEFAULT_MATH", "TENSOR_OP_MATH")
DOUBLES = ("conv_result_scale", "side_input_scale", "leakyrelu_alpha")
_MODES = [xla_name(mode) for mode in ActivationMode]

# Where the proto's defaults differ from the constructor's.
PROTO_DEFAULTS: Fields = {"tensor_ops_enabled": False, "conv_result_scale": 0.0}
ALGORITHM_FIELDS = (
    "algorithm",
    "tensor_ops_enabled",
    "tuning_knobs",
    "is_cudnn_frontend",
    "workspace_size",
)

# message -> field number -> (name, type). The two schemas never reuse a number, so one message
# holds both. A map is spelled as its repeated entries, which is the same on the wire, because
# protobuf's own order of map keys varies between its versions and back ends.
MESSAGES: dict[str, dict[int, tuple[str, str]]] = {
    "Config": {
        1: ("legacy_algorithm", "int64"),
        2: ("legacy_tensor_ops_enabled", "bool"),
        3: ("activation_mode", "ActivationMode"),
        4: ("conv_result_scale", "double"),
        5: ("side_input_scale", "double"),
        6: ("algorithm", "Algorithm"),
        7: ("reordered_int8_nchw_vect", "bool"),
        8: ("leakyrelu_alpha", "double"),
        9: ("serialized_graph", "bytes"),
    },
    "Algorithm": {
        1: ("algo_id", "int64"),
        2: ("math_type", "MathType"),
        4: ("tuning_knobs", "Knob"),
        5: ("is_cudnn_frontend", "bool"),
        6: ("workspace_size", "UInt64Value"),
    },
    "Knob": {1: ("key", "int64"), 2: ("value", "int64")},
    "UInt64Value": {1: ("value", "uint64")},
    # A `Config` read as this message says which schema had the last word on the algorithm.
    "Last": {1: ("legacy_algorithm", "int64"), 2: ("legacy_math", "bool"), 6: ("current", "bytes")},
    # The parts of an autotune file that describe a convolution. The oldest files have `convs`.
    "File": {1: ("version", "int64"), 3: ("convs", "Entry"), 4: ("results", "Entry")},
    "Entry": {2: ("hlo", "string"), 3: ("result", "Result")},
    "Result": {5: ("conv", "LegacyAlgorithm"), 16: ("algorithm", "Algorithm")},
    "LegacyAlgorithm": {1: ("algorithm", "int64"), 2: ("tensor_ops_enabled", "bool")},
}


def field_names(message: str) -> list[str]:
    """The names of a message's fields."""
    return [name for name, _ in MESSAGES[message].values()]


def new_message(name: str) -> Message:
    """Returns an empty message. Every field has presence: it is written only if it was set."""
    return _message_classes()[name]()


def has_algorithm(fields: Fields) -> bool:
    """Whether the `Algorithm` message of these fields holds anything."""
    return fields["workspace_size"] is not None or any(fields[name] for name in ALGORITHM_FIELDS)


def read_algorithm(message: Message) -> Fields:
    """Returns the config's fields that an `Algorithm` message holds."""
    has_workspace = message.HasField("workspace_size")
    return {
        "algorithm": message.algo_id,
        "tensor_ops_enabled": bool(message.math_type),
        "tuning_knobs": {knob.key: knob.value for knob in message.tuning_knobs},
        "is_cudnn_frontend": message.is_cudnn_frontend,
        "workspace_size": message.workspace_size.value if has_workspace else None,
    }


def read_config(message: Message) -> Fields:
    """Returns the fields that a `Config` message of the current schema holds."""
    fields = read_algorithm(message.algorithm)
    fields |= {name: getattr(message, name) for name in ("activation_mode", *DOUBLES)}
    if message.HasField("reordered_int8_nchw_vect"):
        fields["reordered_int8_nchw_vect"] = message.reordered_int8_nchw_vect
    if message.HasField("serialized_graph"):  # The constructor refuses what was not UTF-8.
        fields["serialized_graph"] = message.serialized_graph.decode(errors="surrogateescape")
    return fields


def write_algorithm(fields: Fields, message: Message) -> None:
    """Fills an `Algorithm` message, leaving out defaults as proto3 does."""
    if fields["algorithm"]:
        message.algo_id = fields["algorithm"]
    if fields["tensor_ops_enabled"]:
        message.math_type = MATH_TYPES.index("TENSOR_OP_MATH")
    for key, value in fields["tuning_knobs"]:
        message.tuning_knobs.add(key=key, value=value)
    if fields["is_cudnn_frontend"]:
        message.is_cudnn_frontend = True
    if fields["workspace_size"] is not None:
        message.workspace_size.SetInParent()
    if fields["workspace_size"]:
        message.workspace_size.value = fields["workspace_size"]


@functools.cache
def _message_classes() -> dict[str, type]:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="conv.proto", package="jaxops", syntax="proto2")
    for name, values in {"MathType": MATH_TYPES, "ActivationMode": _MODES}.items():
        file.enum_type.add(
            name=name, value=[{"name": v, "number": n} for n, v in enumerate(values)]
        )
    for message_name, fields in MESSAGES.items():
        message = file.message_type.add(name=message_name)
        if message_name == "Last":
            message.oneof_decl.add(name="last")
        for number, (name, kind) in fields.items():
            label = kinds.LABEL_REPEATED if kind in ("Knob", "Entry") else kinds.LABEL_OPTIONAL
            field = message.field.add(name=name, number=number, label=label)
            if message_name == "Last":
                field.oneof_index = 0
            if kind.islower():
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
            else:
                field.type = kinds.TYPE_MESSAGE if kind in MESSAGES else kinds.TYPE_ENUM
                field.type_name = f".jaxops.{kind}"
    # A private pool cannot clash with the definitions that TensorFlow registers.
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"jaxops.{name}"))
        for name in MESSAGES
    }
