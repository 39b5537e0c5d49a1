"""The search for a config's JSON in the log text round it."""

import re

from jaxops._src.conv.cudnn import json_fields, loose_json, schema
from jaxops._src.conv.cudnn.pasted import QUOTE, SPACE, Cursor, PastedText
from jaxops._src.conv.cudnn.schema import Fields

# Logs are full of braces, so a config is told by its first key: one of its own, or one of the
# GpuBackendConfig round it, which also holds the configs of other ops.
_FIRST_KEYS = (
    *json_fields.CONFIG_KEYS,
    "operation_queue_id",
    "wait_on_operation_queues",
    "force_earliest_schedule",
    "reification_cost",
    "device_type",
    r"\w{1,40}backend_config",
)
_FIRST_KEY = "|".join(_FIRST_KEYS).replace("_", "_?")
_CONFIG_START = re.compile(
    rf"\{{{SPACE}(?:{QUOTE})?(?:{_FIRST_KEY})(?:{QUOTE})?{SPACE}:", re.IGNORECASE
)
_ANY_OBJECT = re.compile(rf"\{{{SPACE}(?:{QUOTE}|\w++{SPACE}:)")
_EMPTY = re.compile(r"""(?:backend_config=)?(["']?)\{\s*\}\1""")


def find_config(text: str) -> Fields:
    """Returns the fields of the one config in `text`, which may repeat it."""
    source = PastedText("text", text)
    if _EMPTY.fullmatch(source.text):
        return dict(schema.PROTO_DEFAULTS)
    cursor = Cursor(source, 0, len(source.text))
    found = None
    while match := _CONFIG_START.search(source.text, cursor.position):
        cursor.position = match.start()
        fields = json_fields.read(source, loose_json.read_object(cursor), strict=True)
        if found and fields and fields != found:
            raise source.error(
                match.start(), "found a second, different config; list them all with conv_calls"
            )
        found = found or fields
    if found:
        return found

    # An object with an unexpected first key: read it, if only to say what is wrong with it.
    match = _ANY_OBJECT.search(source.text)
    cursor.position = start = match.start() if match else 0
    if match and (found := json_fields.read(source, loose_json.read_object(cursor), strict=True)):
        return found
    raise source.error(
        start,
        f"found no convolution config: expected a JSON object with the key {json_fields.WRAPPER} "
        "or conv_result_scale; paste all that follows backend_config=",
    )
