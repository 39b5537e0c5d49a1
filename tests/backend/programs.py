"""Reading a compiled program: which kernels it calls, and what its devices exchange."""

import math
import re
from typing import NamedTuple

_KINDS = "all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute"
_TARGETS = {"native": "jaxops", "cuda": "jaxops_cuda"}


class Collective(NamedTuple):
    kind: str
    size: int  # of one array, in elements
    outside_loops: bool


def collectives(program):
    """One for each array that is communicated."""
    found, (inner, entry) = [], program.as_text().split("\nENTRY")
    for text in (inner, entry):
        for shapes, kind in re.findall(rf" = (.*?) ({_KINDS})(?:-done)?\(", text):
            for dims in re.findall(r"\[([\d,]*)\]", shapes):
                size = math.prod(int(each) for each in dims.split(",") if each)
                found.append(Collective(kind, size, text is entry))
    return found


def kinds(program):
    return {each.kind for each in collectives(program)}


def kernel_calls(program, implementation):
    """The line of each call of a kernel of "native" or "cuda"."""
    target = f'custom_call_target="{_TARGETS[implementation]}"'
    return [line for line in program.as_text().splitlines() if target in line]
