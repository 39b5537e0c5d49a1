"""One convolution's instruction in HLO text, which no library reads when it stands alone."""

import re
from collections.abc import Callable

from jaxops._src.conv.cudnn import json_fields, pasted_json
from jaxops._src.conv.cudnn.call import WINDOW_DEFAULTS, Shape, Window
from jaxops._src.conv.cudnn.config import CudnnConvBackendConfig
from jaxops._src.conv.cudnn.pasted import QUOTE, SPACE, STRING, PastedText
from jaxops._src.conv.cudnn.schema import Fields

_DIM = r"\s*+(?:<=)?[0-9]{1,19}\s*+"
_ARRAY = rf"(pred|bf16|[sufc][0-9][0-9a-z]{{0,12}})\[((?:{_DIM}(?:,{_DIM}){{0,63}})?)\]"
_DEFINITION = re.compile(rf"=\s*+{_ARRAY}|HloModule")
_OPERAND = rf"(?:/\*[^*]*+\*/{SPACE})?(?:{_ARRAY}(?:\{{[^{{}}]*+\}})?{SPACE})?(?:%?([\w.-]++))?"
_WORD = rf"{STRING}|[\w.%>-]++"
_SIZES = r"[0-9]{1,19}(?:x[0-9]{1,19})*+"
_PADS = r"-?[0-9]{1,19}_-?[0-9]{1,19}(?:x-?[0-9]{1,19}_-?[0-9]{1,19})*+"

# What comes before a known place is matched on a reversed slice of bounded length.
_LOOK_BACK = 512
_REVERSED_RESULT = re.compile(
    r"(?:\s++|[nr]\\++)*+(?:\)(?:[^()]++|\)[^()]*+\()*+\(|(?:\}[^{}]*+\{)?\][^\[\]]*+\[\w++)"
)
_REVERSED_NAME = re.compile(r"\s*+=\s*+([\w.-]++)([%\\]?)")


class InstructionReader:
    """Reads instructions in the order of the text, so that no part of it is read twice."""

    def __init__(self, source: PastedText) -> None:
        self._source, self._text = source, source.text
        self.position = self._end = 0
        self._shapes: dict[str | None, Shape] = {}
        self._defined_to = 0

    def read(self, start: int, end: int) -> Fields:
        """Returns the fields of `ConvCall` that the instruction with its opcode at `start` has."""
        self._define_shapes(start)
        self.position, self._end = self._text.index("(", start) + 1, end
        found: Fields = {"operand_shapes": self._operands()}
        if result := _REVERSED_RESULT.match(self._reversed_before(start)):
            shape = re.match(rf"[( ]*+{_ARRAY}", self._text[start - result.end() : start])
            found["name"] = self._name_before(start - result.end())
            found["result_shape"] = shape and _shape(shape)
        readers: dict[str, tuple[str, Callable[[], object]]] = {
            "custom_call_target": ("target", self._target),
            "backend_config": ("config", self._config),
            "operand_precision": ("precision", self._precision),
            "convolution_kind": ("convolution_kind", self._kind),
            "window": ("window", self._window),
            "dim_labels": ("dim_labels", self._dim_labels),
            "feature_group_count": ("feature_group_count", self._count),
            "batch_group_count": ("batch_group_count", self._count),
        }
        while key := self.take(rf",{SPACE}([\w-]++)\s*+="):
            name, read = readers.get(key[1], ("", self._value))
            if name in found:
                raise self._source.error(key.start(1), f"{key[1]} appears twice in one instruction")
            value = read()
            found |= {name: value} if name else {}
        # XLA prints the config last, so whatever follows it is the log's own text.
        if "config" not in found and self.take(r",|\.\.\.|\u2026"):
            raise self.expected("the rest of the instruction, up to its backend_config")
        return found

    def take(self, pattern: str) -> re.Match[str] | None:
        """Moves past white space and `pattern`, if that is next."""
        match = re.compile(f"{SPACE}(?:{pattern})").match(self._text, self.position, self._end)
        self.position = match.end() if match else self.position
        return match

    def expected(self, what: str) -> ValueError:
        """The error for finding something other than `what` next."""
        found = self.take("(.)")
        problem = f"got {found[1]!r}" if found else "but the text is cut off"
        return self._source.error(self.position - bool(found), f"expected {what}, {problem}")

    def _expect(self, pattern: str, what: str) -> re.Match[str]:
        if match := self.take(pattern):
            return match
        raise self.expected(what)

    def _define_shapes(self, end: int) -> None:
        """Notes the shapes defined before `end`: today's XLA prints operands by name alone."""
        for match in _DEFINITION.finditer(self._text, self._defined_to, end):
            if match[1]:
                self._shapes[self._name_before(match.start() + 1)] = _shape(match)
            else:
                self._shapes.clear()
        self._defined_to = end

    def _reversed_before(self, position: int) -> str:
        return self._text[max(position - _LOOK_BACK, 0) : position][::-1]

    def _name_before(self, position: int) -> str | None:
        match = _REVERSED_NAME.match(self._reversed_before(position))
        if match is None:
            return None
        start, end = position - match.end(1), position - match.start(1)
        if match[2] != "%":
            # Without a sigil only a line break, real or spelled \n, parts it from the word before.
            start = max(start + len(match[2]), self._source.line_start(end - 1))
        return self._text[start:end]

    def _operands(self) -> tuple[Shape | None, ...]:
        shapes: list[Shape | None] = []
        while not self.take(r"\)"):
            if shapes:
                self._expect(",", "',' or ')' after an operand")
            operand = self._expect(_OPERAND, "an operand")
            if not (operand[1] or operand[3]):
                raise self.expected("an operand")
            shapes.append(_shape(operand) if operand[1] else self._shapes.get(operand[3]))
        return tuple(shapes)

    def _value(self) -> str:
        """Moves past a value of any kind, and returns its text."""
        start = self._expect("", "").end()
        if self.take(r"[{(\[]"):
            self.position = self._source.closing(start, self._end)
        elif (word := self._expect(_WORD, "a value"))["quote"] and not word["closed"]:
            raise self._source.error(start, "this string is never closed; is it cut off?")
        return self._text[start : self.position]

    def _target(self) -> str:
        return self._expect(rf"({QUOTE})([^\"'\\]++)\1", "a target in quotes")[2]

    def _precision(self) -> str | None:
        return max(re.findall("high(?:est)?", self._value()), default=None)

    def _kind(self) -> str:
        return self._expect("(fprop|dgrad|wgrad|unset)", "fprop, dgrad or wgrad")[1]

    def _config(self) -> CudnnConvBackendConfig:
        quote = re.escape(self._expect(f"((?:{QUOTE})?)", "")[1])
        if quote and self.take(quote):
            return CudnnConvBackendConfig().clear()
        start = self._expect(r"\{", "'{'").end() - 1
        self.position = end = self._source.closing(start, self._end)
        config = pasted_json.read(self._source, start, end, CudnnConvBackendConfig, strict=False)
        if config is None:
            raise self._source.error(start, f"backend_config has no {json_fields.WRAPPER}")
        self._expect(quote, "the quote that ends backend_config")
        return config

    def _window(self) -> Window:
        start, names = self._expect(r"\{", "'{'").start(), Window._fields
        fields: Fields = {}
        while not self.take(r"\}"):
            name = self._expect(rf"({'|'.join(names)})\s*+=", f"one of {', '.join(names)}")[1]
            pattern, example = (_PADS, "1_1x0_0") if name == "pad" else (_SIZES, "3x3")
            words = self._expect(f"({pattern})", f"a {name} such as {example}")[1].split("x")
            fields[name] = tuple(
                tuple(map(int, word.split("_"))) if name == "pad" else int(word) for word in words
            )
        rank = len(fields.setdefault("size", ()))
        for name, default in WINDOW_DEFAULTS.items():
            if (count := len(fields.setdefault(name, (default,) * rank))) != rank:
                problem = f"the window's size has {rank} dimensions but its {name} {count}"
                raise self._source.error(start, problem)
        return Window(**fields)

    def _dim_labels(self) -> str:
        what = "dim_labels such as b01f_o01i->b01f"
        inputs = self._expect(r"(([bf0-9?]{1,64})_[io0-9?]++->)", what)
        # The next line may have been joined on; the output has as many labels as the input.
        return inputs[1] + self._expect(rf"([bf0-9?]{{{len(inputs[2])}}})", what)[1]

    def _count(self) -> int:
        count = self._expect(r"([0-9]{1,19})(?=(\s*+,)?)", "a group count")
        line = self._source.line_start(count.end() - 1)
        if line > count.start(1) and not count[2]:
            self.position = line  # This is no wrapped number, but the date that starts a log line.
        return int(self._text[count.start(1) : self.position])


def _shape(match: re.Match[str]) -> Shape:
    dims = match[2].replace("<=", "").split(",") if match[2] else ()
    return Shape(match[1], tuple(map(int, dims)))
