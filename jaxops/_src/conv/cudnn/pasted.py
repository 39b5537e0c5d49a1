"""Text as people paste it: wrapped at any column, coloured, and escaped any number of times."""

import array
import bisect
import functools
import itertools
import re
from typing import Any

from jaxops._src.conv.cudnn.schema import MAX_DEPTH

SPACE = r"(?:\s++|\\{1,16}[nrt])*"  # the repr of a message spells its line breaks out
QUOTE = r"""\\{0,16}["']"""

_SPACE = re.compile(SPACE)
_QUOTE = re.compile(QUOTE)
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,32}[mK]")
_BRACKET_OR_QUOTE = re.compile(r'[\[\]{}()]|\\{0,16}"')
_CLOSERS = {"{": "}", "[": "]", "(": ")"}


def check_text(name: str, text: Any) -> None:
    """Raises unless `text` is a string that was decoded properly."""
    if not isinstance(text, str):
        raise TypeError(
            f"{name} must be a str, got {type(text).__name__}; pass the text itself, such as "
            "path.read_text(), compiled.as_text(), data.decode() or str(error)"
        )
    if "\0" in text[:8]:
        raise ValueError(
            f"{name}, line 1: found a NUL character; if the file is UTF-16, as PowerShell "
            "writes them, read it with encoding='utf-16'"
        )


class PastedText:
    """An argument's lines, joined into `text`, since a terminal may wrap inside any word."""

    def __init__(self, name: str, text: Any) -> None:
        check_text(name, text)
        self._name = name
        self._original = _COLOUR.sub("", text.removeprefix("\ufeff"))
        lines = list(map(str.strip, self._original.splitlines())) or [""]
        self._starts = array.array("q", itertools.accumulate(map(len, lines[:-1]), initial=0))
        self.text = "".join(lines).replace("\u201c", '"').replace("\u201d", '"')

    def line_start(self, position: int) -> int:
        """Where in `text` the pasted line that holds `position` begins."""
        return self._starts[bisect.bisect_right(self._starts, position) - 1]

    def error(self, position: int, problem: str) -> ValueError:
        """The error for a fault at `text[position]`, with its place in the pasted text."""
        index = bisect.bisect_right(self._starts, min(position, max(len(self.text) - 1, 0))) - 1
        line = (self._original.splitlines() or [""])[index]
        column = position - self._starts[index] + len(line) - len(line.lstrip())
        near = line[max(column - 25, 0) : column + 25].strip()
        return ValueError(
            f"{self._name}, line {index + 1}, column {column + 1}: {problem} (near {near!r})"
        )


class Cursor:
    """A position that moves forward through `source.text[:end]`."""

    def __init__(self, source: PastedText, position: int, end: int) -> None:
        self.source = source
        self.text = source.text
        self.position = position
        self.end = end

    def peek(self) -> str:
        """Skips white space and returns the next character, or "" at the end."""
        self._advance(_SPACE)
        return self.text[self.position] if self.position < self.end else ""

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Moves past white space, then past `pattern` if it is next."""
        self._advance(_SPACE)
        return self._advance(pattern)

    def take_literal(self, literal: str) -> bool:
        """As `take`, for fixed text."""
        self._advance(_SPACE)
        found = self.text.startswith(literal, self.position, self.end)
        self.position += len(literal) * found
        return found

    def expected(self, what: str) -> ValueError:
        """The error for finding something other than `what` here."""
        found = self.peek()
        if not found:
            return self.source.error(self.position, f"expected {what}, but the text is cut off")
        return self.source.error(self.position, f"expected {what}, got {found!r}")

    def check_depth(self, depth: int) -> None:
        """Refuses nesting past the limit."""
        if depth > MAX_DEPTH:
            problem = f"nesting is deeper than the limit of {MAX_DEPTH}"
            raise self.source.error(self.position, problem)

    def take_string(self) -> str | None:
        """Returns the string that is next, if one is, with only its own escapes left in it."""
        opening = self.take(_QUOTE)
        if opening is None:
            return None
        quote = opening.group()
        start = self.position
        self._advance(_string_body(quote))
        body = self.text[start : self.position]
        if not self.text.startswith(quote, self.position, self.end):
            problem = "this string is never closed; is the text cut off?"
            raise self.source.error(opening.start(), problem)
        self.position += len(quote)
        if len(quote) > 1 and "\\" in body:
            width = _backslash_width(quote)
            return re.sub(r"\\+", lambda run: "\\" * (len(run.group()) // width), body)
        return body

    def skip_brackets(self) -> None:
        """Moves past the bracket that is next, and all that it encloses."""
        closers: list[str] = []
        while match := _BRACKET_OR_QUOTE.search(self.text, self.position, self.end):
            self.position = match.start()
            token = match.group()
            if token.endswith('"'):
                self.take_string()
                continue
            if token in _CLOSERS:
                closers.append(_CLOSERS[token])
                self.check_depth(len(closers))
            elif token != (closer := closers.pop()):
                raise self.expected(repr(closer))
            self.position += 1
            if not closers:
                return
        self.position = self.end
        raise self.expected(repr(closers[-1]))

    def _advance(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = pattern.match(self.text, self.position, self.end)
        if match:
            self.position = match.end()
        return match


def _backslash_width(quote: str) -> int:
    """How many backslashes spell one, in text whose quotes are spelled `quote`.

    Each round of escaping doubles the backslashes, and may put one more before a quote.
    """
    return 1 << (len(quote) - 1).bit_length()


@functools.cache
def _string_body(quote: str) -> re.Pattern[str]:
    width, mark = _backslash_width(quote), quote[-1]
    inner_quote = rf"\\{{{width + len(quote) - 1}}}{mark}"
    return re.compile(rf"(?:[^\\{mark}]++|\\{{{2 * width}}}|{inner_quote}|\\++[^\\{mark}])*")
