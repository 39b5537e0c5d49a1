"""Where each field of a text-format message lies, so that one can be replaced and no other touched.

protobuf reads the values, but cannot rewrite a file: it drops comments and unknown fields.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxops._src.conv.cudnn import pasted, schema

_SPACE = re.compile(r"(?:[\s\ufeff]++|#[^\r\n]*+)*")
_NAME = re.compile(r"\w++|\[[\w./ -]++\]", re.ASCII)
_WORD = re.compile(r"-?\s*+[\w.+-]++", re.ASCII)
_STRING = re.compile(r""""[^"\\\n]*+(?:\\.[^"\\\n]*+)*"|'[^'\\\n]*+(?:\\.[^'\\\n]*+)*'""")
_ESCAPE = re.compile(r"""\\(?:[abfnrtvxuU\\'"0-3]|[4-7](?![0-7]{2})|(?P<invalid>.))""")
_CLOSERS = {"{": "}", "<": ">"}


class Field(NamedTuple):
    """A field that spans `text[start:end]`. Only a message has `children`."""

    name: str
    start: int
    end: int
    children: "list[Field] | None"

    def named(self, *names: str) -> "list[Field]":
        """The children that have one of these names."""
        return [child for child in self.children or () if child.name in names]


class TextProto:
    """The argument called `name`, which holds a message in protobuf's text format."""

    def __init__(self, name: str, text: Any) -> None:
        pasted.check_text(name, text)
        self._name = name
        self.text: str = text
        self._position = 0

    def fields(self, closer: str = "", depth: int = 0) -> Iterator[Field]:
        """Yields the fields up to `closer`, or to the end of the text."""
        while self._peek() != closer:
            start = self._position
            name = self._expect(_NAME, f"a field's name or {closer!r}" if closer else "a field")
            has_colon = self._take(":")
            if self._take("["):
                while not self._take("]"):
                    yield self._value(name, self._position, has_colon, depth)
                    self._take(",")
            else:
                yield self._value(name, start, has_colon, depth)
            self._take(",;")

    def parse(self, field: Field, message_name: str) -> Any:
        """Reads one field's value into a new message of its parent's type."""
        from google.protobuf import text_format

        # protobuf only warns about these.
        for escape in _ESCAPE.finditer(self.text, field.start, field.end):
            if escape["invalid"]:
                raise self.error(escape.start(), f"{escape.group()} is not a valid escape")
        message = schema.new_message(message_name)
        try:
            text_format.Parse(self.text[field.start : field.end], message, allow_unknown_field=True)
        except (text_format.ParseError, ValueError) as error:
            reason = str(error).rpartition("': ")[2]  # protobuf quotes the whole line first
            raise self.error(field.start, f"cannot read {field.name}: {reason:.200}") from None
        return message

    def error(self, position: int, problem: str) -> ValueError:
        """The error for a fault at `text[position]`."""
        line = self.text.count("\n", 0, position) + 1
        column = position - self.text.rfind("\n", 0, position)
        return ValueError(f"{self._name}, line {line}, column {column}: {problem}")

    def _value(self, name: str, start: int, has_colon: bool, depth: int) -> Field:
        opener = self._peek()
        if opener in _CLOSERS:
            if depth >= schema.MAX_DEPTH:
                problem = f"nesting is deeper than the limit of {schema.MAX_DEPTH}"
                raise self.error(self._position, problem)
            self._position += 1
            children = list(self.fields(_CLOSERS[opener], depth + 1))
            self._position += 1
            return Field(name, start, self._position, children)
        if not has_colon:
            raise self._expected(f"':' or '{{' after {name!r:.80}")
        if opener not in ("'", '"'):
            self._expect(_WORD, f"a value for {name:.80}")
        end = self._position
        while opener in ("'", '"'):  # adjacent strings are one value
            self._expect(_STRING, "a string that ends on its line")
            end, opener = self._position, self._peek()
        return Field(name, start, end, None)

    def _peek(self) -> str:
        if space := _SPACE.match(self.text, self._position):
            self._position = space.end()
        return self.text[self._position : self._position + 1]

    def _take(self, characters: str) -> bool:
        found = self._peek() in tuple(characters)
        self._position += found
        return found

    def _expect(self, pattern: re.Pattern[str], what: str) -> str:
        match = pattern.match(self.text, self._position)
        if match is None:
            raise self._expected(what)
        self._position = match.end()
        return match.group()

    def _expected(self, what: str) -> ValueError:
        found = self.text[self._position : self._position + 20]
        problem = f"got {found!r}" if found else "but the text is cut off"
        return self.error(
            self._position, f"expected {what}, {problem}; pass the whole text of a .textproto file"
        )
