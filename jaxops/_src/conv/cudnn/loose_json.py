"""A JSON reader that also takes escaped quotes and bare words, and remembers where keys were."""

import json
import re
from typing import Any

from jaxops._src.conv.cudnn.pasted import Cursor

_WORD = re.compile(r"[\w.+-]+", re.ASCII)
_INTEGER = re.compile(r"[+-]?[0-9]{1,40}")
_CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False}


class JsonObject(dict[str, Any]):
    """An object's members, with the positions of its brace and of its keys."""

    def __init__(self, start: int) -> None:
        super().__init__()
        self.start = start
        self.positions: dict[str, int] = {}


def read_object(cursor: Cursor, depth: int = 1) -> JsonObject:
    """Reads the object at the cursor."""
    if not cursor.take_literal("{"):
        raise cursor.expected("'{'")
    cursor.check_depth(depth)
    members = JsonObject(cursor.position - 1)
    while not cursor.take_literal("}"):
        position = cursor.position
        key = _read_string(cursor)
        if key is None:
            key = _read_word(cursor, "a key or '}'")
        if key in members:
            raise cursor.source.error(position, f"{key!r:.80} appears twice; keep one")
        if not cursor.take_literal(":"):
            raise cursor.expected("':'")
        members[key] = _read_value(cursor, depth)
        members.positions[key] = position
        _take_comma(cursor, "}")
    return members


def _read_value(cursor: Cursor, depth: int) -> Any:
    if cursor.peek() == "{":
        return read_object(cursor, depth + 1)
    if cursor.take_literal("["):
        cursor.check_depth(depth + 1)
        items = []
        while not cursor.take_literal("]"):
            items.append(_read_value(cursor, depth + 1))
            _take_comma(cursor, "]")
        return items
    if (string := _read_string(cursor)) is not None:
        return string
    word = _read_word(cursor, "a value")
    # Other numbers stay words: protobuf's JSON lets any number be written as a string.
    return int(word) if _INTEGER.fullmatch(word) and word != "-0" else _CONSTANTS.get(word, word)


def _take_comma(cursor: Cursor, closer: str) -> None:
    if not cursor.take_literal(",") and cursor.peek() != closer:
        raise cursor.expected(f"',' or {closer!r}")


def _read_word(cursor: Cursor, what: str) -> str:
    word = cursor.take(_WORD)
    if word is None:
        raise cursor.expected(what)
    return word.group()


def _read_string(cursor: Cursor) -> str | None:
    start = cursor.position
    body = cursor.take_string()
    if body is None or "\\" not in body:
        return body
    try:
        return json.loads(f'"{body}"', strict=False)
    except json.JSONDecodeError as error:
        raise cursor.source.error(start, f"this string is not valid JSON: {error.msg}") from None
