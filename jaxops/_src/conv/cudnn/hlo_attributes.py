"""The attributes that follow a convolution's operands in HLO text."""

import re
from typing import Any

from jaxops._src.conv.cudnn import json_fields, loose_json
from jaxops._src.conv.cudnn.call import WINDOW_DEFAULTS, Window
from jaxops._src.conv.cudnn.config import CudnnConvBackendConfig
from jaxops._src.conv.cudnn.pasted import QUOTE, SPACE, Cursor

_KEY = re.compile(rf",{SPACE}([\w-]++)\s*+=")
_CUT_OFF = re.compile(r",|\.\.\.|\u2026")
_QUOTE = re.compile(QUOTE)
_WORD = re.compile(r"[\w.%>-]+")
_COUNT = re.compile(r"[0-9]{1,19}")
_DIM_LABELS = re.compile(r"([bf0-9?]++)_[io0-9?]++->")
_OUTPUT_LABELS = re.compile(r"[bf0-9?]+")
_WINDOW_KEY = re.compile(rf"({'|'.join(Window._fields)})\s*+=")
_SIZES = re.compile(r"[0-9]{1,19}(?:x[0-9]{1,19})*")
_PADS = re.compile(r"-?[0-9]{1,19}_-?[0-9]{1,19}(?:x-?[0-9]{1,19}_-?[0-9]{1,19})*")
# Braces four deep: a guess at where a config ends, used only to look it up among those read.
_BRACES = re.compile(r"\{[^{}]*+(?:" * 3 + r"\{[^{}]*+\}" + r"[^{}]*+)*\}" * 3)

ConfigCache = dict[str, CudnnConvBackendConfig]


def read_attributes(cursor: Cursor, configs: ConfigCache) -> dict[str, Any]:
    """Reads to the end of the instruction, and returns the fields of `ConvCall` that it met."""
    found: dict[str, Any] = {}
    value: Any
    while match := cursor.take(_KEY):
        key = match.group(1)
        if key == "custom_call_target":
            name, value = "target", cursor.take_string()
            if not value:
                raise cursor.expected("a target in quotes")
        elif key in _READERS:
            name, value = key, _READERS[key](cursor)
        elif key == "backend_config":
            name, value = "config", _read_config(cursor, configs)
        else:
            _skip_value(cursor)
            continue
        if name in found:
            raise cursor.source.error(match.start(1), f"{key} appears twice in one instruction")
        found[name] = value
    # XLA prints the config last, so whatever follows it is the log's own text.
    if "config" not in found and cursor.take(_CUT_OFF):
        raise cursor.expected("the rest of the instruction, up to its backend_config")
    return found


def _read_config(cursor: Cursor, configs: ConfigCache) -> CudnnConvBackendConfig:
    quote = cursor.take(_QUOTE)
    if quote and cursor.take_literal(quote.group()):
        return CudnnConvBackendConfig().clear()
    cursor.peek()
    start = cursor.position
    guess = _BRACES.match(cursor.text, start, cursor.end)
    if guess and (config := configs.get(guess.group())):
        cursor.position = guess.end()
    else:
        members = loose_json.read_object(cursor)
        fields = json_fields.read(cursor.source, members, strict=False)
        if fields is None:
            raise cursor.source.error(start, f"backend_config has no {json_fields.WRAPPER}")
        config = configs[cursor.text[start : cursor.position]] = CudnnConvBackendConfig(**fields)
    if quote and not cursor.take_literal(quote.group()):
        raise cursor.expected("the quote that ends backend_config")
    return config


def _read_window(cursor: Cursor) -> Window:
    start = cursor.position
    if not cursor.take_literal("{"):
        raise cursor.expected("'{'")
    fields: dict[str, tuple[Any, ...]] = {}
    while not cursor.take_literal("}"):
        key = cursor.take(_WINDOW_KEY)
        if key is None:
            raise cursor.expected(f"'}}' or one of {', '.join(Window._fields)}")
        name = key.group(1)
        value = cursor.take(_PADS if name == "pad" else _SIZES)
        if value is None:
            raise cursor.expected(f"a {name} such as {'1_1x0_0' if name == 'pad' else '3x3'}")
        fields[name] = tuple(
            tuple(map(int, word.split("_"))) if name == "pad" else int(word)
            for word in value.group().split("x")
        )
    rank = len(fields.setdefault("size", ()))
    for name, default in WINDOW_DEFAULTS.items():
        if len(fields.setdefault(name, (default,) * rank)) != rank:
            problem = f"the window's size has {rank} dimensions but its {name} {len(fields[name])}"
            raise cursor.source.error(start, problem)
    return Window(**fields)


def _read_dim_labels(cursor: Cursor) -> str:
    inputs = cursor.take(_DIM_LABELS)
    output = inputs and cursor.take(_OUTPUT_LABELS)
    if not inputs or not output or len(output.group()) < len(inputs.group(1)):
        raise cursor.expected("dim_labels such as b01f_o01i->b01f")
    # The next line may have been joined on; the output has as many labels as the input.
    cursor.position = output.start() + len(inputs.group(1))
    return inputs.group() + cursor.text[output.start() : cursor.position]


def _read_count(cursor: Cursor) -> int:
    count = cursor.take(_COUNT)
    if count is None:
        raise cursor.expected("a group count")
    line = cursor.source.line_start(count.end() - 1)
    if line > count.start() and cursor.peek() != ",":
        cursor.position = line  # not a wrapped number, but a log line that starts with its date
    return int(cursor.text[count.start() : min(cursor.position, count.end())])


def _skip_value(cursor: Cursor) -> None:
    if cursor.peek() in ("{", "(", "["):
        cursor.skip_brackets()
    elif cursor.take_string() is None and not cursor.take(_WORD):
        raise cursor.expected("a value")


_READERS: dict[str, Any] = {
    "window": _read_window,
    "dim_labels": _read_dim_labels,
    "feature_group_count": _read_count,
    "batch_group_count": _read_count,
}
