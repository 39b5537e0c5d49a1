"""XLA's messages, described at run time so that no generated code ties users to a protobuf."""

import functools
from typing import Any

Fields = dict[str, Any]  # the arguments of a CudnnConvBackendConfig

INT64 = range(-(2**63), 2**63)
UINT64 = range(2**64)
MATH_TYPES = ("DEFAULT_MATH", "TENSOR_OP_MATH")
MAX_DEPTH = 32  # of nesting, in every parser here; XLA's own output stays under 8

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
        3: ("activation_mode", "int64"),
        4: ("conv_result_scale", "double"),
        5: ("side_input_scale", "double"),
        6: ("algorithm", "Algorithm"),
        7: ("reordered_int8_nchw_vect", "bool"),
        8: ("leakyrelu_alpha", "double"),
        9: ("serialized_graph", "string"),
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
    # The parts of an autotune file's entry that describe a convolution.
    "Entry": {2: ("hlo", "string")},
    "Result": {5: ("conv", "LegacyAlgorithm"), 16: ("algorithm", "Algorithm")},
    "LegacyAlgorithm": {1: ("algorithm", "int64"), 2: ("tensor_ops_enabled", "bool")},
}


def new_message(name: str) -> Any:
    """Returns an empty message. Every field has presence: it is written only if it was set."""
    return _message_classes()[name]()


def has_algorithm(fields: Fields) -> bool:
    """Whether the `Algorithm` message of these fields holds anything."""
    return fields["workspace_size"] is not None or any(fields[name] for name in ALGORITHM_FIELDS)


def read_algorithm(message: Any) -> Fields:
    """Returns the config's fields that an `Algorithm` message holds."""
    has_workspace = message.HasField("workspace_size")
    return {
        "algorithm": message.algo_id,
        "tensor_ops_enabled": bool(message.math_type),
        "tuning_knobs": {knob.key: knob.value for knob in message.tuning_knobs},
        "is_cudnn_frontend": message.is_cudnn_frontend,
        "workspace_size": message.workspace_size.value if has_workspace else None,
    }


def write_algorithm(fields: Fields, message: Any) -> None:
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
def _message_classes() -> dict[str, Any]:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="conv.proto", package="jaxops", syntax="proto2")
    math_type = file.enum_type.add(name="MathType")
    for number, name in enumerate(MATH_TYPES):
        math_type.value.add(name=name, number=number)
    for message_name, fields in MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, (name, kind) in fields.items():
            label = kinds.LABEL_REPEATED if kind == "Knob" else kinds.LABEL_OPTIONAL
            field = message.field.add(name=name, number=number, label=label)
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
