"""The config's fields as XLA spells them in JSON."""

import difflib
import json
import math
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from jaxops._src.conv.cudnn import schema
from jaxops._src.conv.cudnn.activation_mode import as_activation_mode, xla_name
from jaxops._src.conv.cudnn.loose_json import JsonObject
from jaxops._src.conv.cudnn.pasted import PastedText
from jaxops._src.conv.cudnn.schema import Fields

WRAPPER = "cudnn_conv_backend_config"

_INTEGER = re.compile(r"[+-]?[0-9]{1,40}")
_NUMBER = re.compile(r"[+-]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?")


def write(fields: Fields, *, legacy: bool, keep_algorithm: bool) -> str:
    """Writes a config with the keys, order and number formats of XLA's printer."""
    if fields["unknown_fields"]:
        raise ValueError(
            "JSON cannot hold unknown_fields, whose names are not known; use to_bytes, or drop "
            "them with dataclasses.replace(config, unknown_fields=b'')"
        )
    mode = fields["activation_mode"]
    result_scale, side_scale, alpha = (
        _shortest(fields[name])
        for name in ("conv_result_scale", "side_input_scale", "leakyrelu_alpha")
    )
    if legacy:
        flat = {
            "algorithm": str(fields["algorithm"]),
            "tensor_ops_enabled": fields["tensor_ops_enabled"],
            "conv_result_scale": result_scale,
            "activation_mode": str(mode.value),
            "side_input_scale": side_scale,
        }
        return json.dumps(flat, separators=(",", ":"))
    algorithm = {
        "algo_id": str(fields["algorithm"]),
        "math_type": schema.MATH_TYPES[fields["tensor_ops_enabled"]],
        "tuning_knobs": {str(key): str(value) for key, value in fields["tuning_knobs"]},
        "is_cudnn_frontend": fields["is_cudnn_frontend"],
    }
    if fields["workspace_size"] is not None:
        algorithm["workspace_size"] = str(fields["workspace_size"])
    members = {
        "activation_mode": xla_name(mode),
        "conv_result_scale": result_scale,
        "side_input_scale": side_scale,
        "algorithm": algorithm if keep_algorithm or schema.has_algorithm(fields) else None,
        "reordered_int8_nchw_vect": fields["reordered_int8_nchw_vect"],
        "leakyrelu_alpha": alpha,
        "serialized_graph": fields["serialized_graph"],
    }
    present = {key: value for key, value in members.items() if value is not None}
    return json.dumps({WRAPPER: present}, separators=(",", ":"))


def read(source: PastedText, members: JsonObject, *, strict: bool) -> Fields | None:
    """Returns the fields in any of the three spellings, or None for another kind of object.

    An unknown key that holds a value raises if `strict`, and warns otherwise.
    """
    keys = {_snake_case(key): key for key in members}
    if WRAPPER in keys:
        inner = members[keys[WRAPPER]]
        if not isinstance(inner, JsonObject):
            raise source.error(members.positions[keys[WRAPPER]], f"{WRAPPER} must be an object")
        for key in keys.keys() & CONFIG_KEYS.keys():
            raise source.error(members.positions[keys[key]], f"move {key} inside {WRAPPER}")
        members = inner
    elif members and keys.keys().isdisjoint(CONFIG_KEYS):
        return None
    fields: Fields = {}
    for name, value, position in _convert(source, members, CONFIG_KEYS, strict):
        if name in fields:
            raise source.error(position, f"this sets {name} a second time; keep one")
        fields[name] = value
    return schema.PROTO_DEFAULTS | fields


def _convert(
    source: PastedText, members: JsonObject, known: "_Keys", strict: bool
) -> Iterator[tuple[str, Any, int]]:
    for written, value in members.items():
        key, position = _snake_case(written), members.positions[written]
        if key not in known:
            # XLA prints every field, so one that it gains later shows up at its default.
            if value not in (None, 0, "0", "", [], {}):
                _report_unknown(source, position, key, known, strict)
        elif key == "algorithm" and isinstance(value, JsonObject):
            yield from _convert(source, value, _ALGORITHM_KEYS, strict)
        elif value is not None:
            name, convert = known[key]
            try:
                converted = convert(key, value)
            except (TypeError, ValueError) as error:
                raise source.error(position, str(error)) from None
            yield name, converted, position


def _report_unknown(
    source: PastedText, position: int, key: str, known: "_Keys", strict: bool
) -> None:
    if not strict:
        warnings.warn(f"jaxops does not know {key!r:.80} in {WRAPPER}: left out", stacklevel=2)
        return
    close = difflib.get_close_matches(key[:80], known, n=1)
    fix = f"did you mean {close[0]!r}?" if close else f"the keys here are {', '.join(known)}"
    raise source.error(position, f"unknown key {key!r:.80}; {fix}")


def _snake_case(key: str) -> str:
    """protobuf's JSON allows `convResultScale` too."""
    return key if key.islower() else re.sub("(?<=[a-z0-9])(?=[A-Z])", "_", key).lower()


def _shortest(value: float) -> float | int:
    return int(value) if value.is_integer() and abs(value) < 1e15 else value


def _integer(key: str, value: Any, bounds: range = schema.INT64) -> int:
    number = int(value) if isinstance(value, str) and _INTEGER.fullmatch(value) else value
    if type(number) is not int or number not in bounds:
        raise ValueError(
            f"{key} must be an integer from {bounds[0]} to {bounds[-1]}, got {value!r:.80}"
        )
    return number


def _number(key: str, value: Any) -> float:
    is_number = type(value) is int or (isinstance(value, str) and _NUMBER.fullmatch(value))
    if not is_number or not math.isfinite(float(value)):
        raise ValueError(f"{key} must be a finite number, got {value!r:.80}")
    return float(value)


def _flag(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{key} must be true or false, got {value!r:.80}")
    return value


def _string(key: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{key} must be a string, got {value!r:.80}")
    return value.encode().decode()  # refuses half of a surrogate pair


def _activation(key: str, value: Any) -> int:
    is_digits = isinstance(value, str) and _INTEGER.fullmatch(value)
    return as_activation_mode(key, int(value) if is_digits else value)


def _math_type(key: str, value: Any) -> bool:
    for number, name in enumerate(schema.MATH_TYPES):
        if str(value) in (name, str(number)):
            return bool(number)
    raise ValueError(f"{key} must be {' or '.join(schema.MATH_TYPES)}, got {value!r:.80}")


def _knobs(key: str, value: Any) -> tuple[tuple[int, int], ...]:
    if not isinstance(value, JsonObject):
        raise ValueError(f'{key} must be an object such as {{"2":"3"}}, got {value!r:.80}')
    knobs = {_integer("a knob", k): _integer(f"knob {k}", v) for k, v in value.items()}
    if len(knobs) < len(value):
        raise ValueError(f"{key} sets a knob twice; keep one value")
    return tuple(sorted(knobs.items()))


# JSON key -> (the config's field, how to read it)
_Keys = dict[str, tuple[str, Callable[[str, Any], Any]]]
CONFIG_KEYS: _Keys = {
    "algorithm": ("algorithm", _integer),
    "tensor_ops_enabled": ("tensor_ops_enabled", _flag),
    "activation_mode": ("activation_mode", _activation),
    "conv_result_scale": ("conv_result_scale", _number),
    "side_input_scale": ("side_input_scale", _number),
    "leakyrelu_alpha": ("leakyrelu_alpha", _number),
    "reordered_int8_nchw_vect": ("reordered_int8_nchw_vect", _flag),
    "serialized_graph": ("serialized_graph", _string),
}
_ALGORITHM_KEYS: _Keys = {
    "algo_id": ("algorithm", _integer),
    "math_type": ("tensor_ops_enabled", _math_type),
    "tuning_knobs": ("tuning_knobs", _knobs),
    "is_cudnn_frontend": ("is_cudnn_frontend", _flag),
    "workspace_size": ("workspace_size", lambda key, value: _integer(key, value, schema.UINT64)),
}
