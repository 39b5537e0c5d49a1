"""The names and shapes in HLO text."""

import re

from jaxops._src.conv.cudnn.call import Shape
from jaxops._src.conv.cudnn.pasted import Cursor, PastedText

_DIM = r"\s*+(?:<=)?[0-9]{1,19}\s*+"
_ARRAY = rf"(pred|bf16|[sufc][0-9][0-9a-z]{{0,12}})\[((?:{_DIM}(?:,{_DIM}){{0,63}})?)\]"
_SHAPE = re.compile(rf"{_ARRAY}(?:\{{[^{{}}]*+\}})?")
_DEFINITION = re.compile(rf"=\s*+{_ARRAY}")
_OPERAND_NAME = re.compile(r"%?([\w.-]+)")
_INDEX_COMMENT = re.compile(r"/\*[^*]*+\*/")

# What comes before a known place is matched on a reversed slice of bounded length.
_LOOK_BACK = 512
_REVERSED_RESULT = re.compile(
    r"(?:\s++|[nr]\\++)*(?:\)(?:[^()]++|\)[^()]*+\()*\(|(?:\}[^{}]*+\{)?\][^\[\]]*+\[\w++)"
)
_REVERSED_NAME = re.compile(r"\s*+=\s*+([\w.-]++)([%\\]?)")


def result_before(source: PastedText, position: int) -> tuple[str | None, Shape | None]:
    """Returns the name and first result of the instruction whose opcode is at `position`."""
    match = _REVERSED_RESULT.match(_reversed_before(source, position))
    if match is None:
        return None, None
    start = position - match.end()
    shape = _SHAPE.match(source.text[start:position].lstrip("( "))
    return _name_before(source, start), _shape(shape) if shape else None


class Definitions:
    """The shapes of the instructions so far: today's XLA prints operands by name alone."""

    def __init__(self, source: PastedText) -> None:
        self._source = source
        self._read_to = 0
        self._found: dict[str | None, int] = {}

    def shape(self, name: str, position: int) -> Shape | None:
        """Returns the shape of the last `name` in this module. `position` must never go back."""
        text = self._source.text
        if (module := text.rfind("HloModule", self._read_to, position)) >= 0:
            self._read_to = module
            self._found.clear()
        for definition in _DEFINITION.finditer(text, self._read_to, position):
            self._found[_name_before(self._source, definition.start() + 1)] = definition.start()
        self._read_to = position
        match = _DEFINITION.match(text, self._found[name]) if name in self._found else None
        return _shape(match) if match else None


def read_operands(cursor: Cursor, definitions: Definitions) -> tuple[Shape | None, ...]:
    """Reads operands up to their closing bracket; each has a shape, a name or both."""
    start = cursor.position
    shapes: list[Shape | None] = []
    while not cursor.take_literal(")"):
        if shapes and not cursor.take_literal(","):
            raise cursor.expected("',' or ')' after an operand")
        cursor.take(_INDEX_COMMENT)
        shape, name = cursor.take(_SHAPE), cursor.take(_OPERAND_NAME)
        if shape:
            shapes.append(_shape(shape))
        elif name:
            shapes.append(definitions.shape(name.group(1), start))
        else:
            raise cursor.expected("an operand")
    return tuple(shapes)


def _shape(match: re.Match[str]) -> Shape:
    dtype, dims = match.groups()
    return Shape(dtype, tuple(map(int, dims.replace("<=", "").split(","))) if dims else ())


def _reversed_before(source: PastedText, position: int) -> str:
    return source.text[max(position - _LOOK_BACK, 0) : position][::-1]


def _name_before(source: PastedText, position: int) -> str | None:
    match = _REVERSED_NAME.match(_reversed_before(source, position))
    if match is None:
        return None
    start, end = position - match.end(1), position - match.start(1)
    if match.group(2) != "%":
        # Without a sigil only a line break, real or spelled \n, parts it from the word before.
        start = max(start + len(match.group(2)), source.line_start(end - 1))
    return source.text[start:end]
