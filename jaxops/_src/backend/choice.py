"""Choosing an implementation: what can be refused at the call, and the rest at lowering."""

import sys
import warnings

from jaxops._src import checks
from jaxops._src.backend.op import Args, Implementation, Op, Spec
from jaxops._src.backend.target import Target, flag


def check_name(op: Op[Spec, Args], requested: object) -> None:
    """Raises unless `requested` is None or names an implementation of `op`."""
    names = [None, "reference", *sorted(each.backend.name for each in op.implementations)]
    checks.check_choice(f"implementation (of {op.name})", requested, names)


def check_support(op: Op[Spec, Args], spec: Spec, args: Args, requested: str | None) -> None:
    """Raises if the implementation named cannot do this call on any target."""
    if requested is not None and (lack := _named(op, requested).lacks(spec, Target(), args)):
        raise _refusal(op, requested, f"it lacks {lack}")


def choose(
    op: Op[Spec, Args],
    spec: Spec,
    args: Args,
    requested: str | None,
    target: Target,
    backward: bool = False,
) -> Implementation[Spec, Args]:
    """The implementation named, or else the fastest that supports this pass of the call."""
    if requested is not None:
        named = _named(op, requested)
        if reason := named.backend.retired(target):
            message = f"implementation={requested!r} now does what None does, because {reason}"
            warnings.warn(f"{message}. Pass None", DeprecationWarning, stacklevel=1)
        elif reason := _obstacle(named, spec, target, args):
            raise _refusal(op, requested, reason)
        else:
            log(op, requested, "it was asked for")
            return named
    passed_over = []
    for each in op.implementations:
        reason = (
            _obstacle(each, spec, target, args)
            or each.backend.only_by_name(target)
            or each.slower(spec, target, args)
            or (each.slower_backward(spec, target, args) if backward else None)
        )
        if not reason:
            break
        passed_over.append(f"not {each.backend.name!r}: {reason}")
    log(op, each.backend.name, "; ".join([f"the fastest on {target.platform}", *passed_over]))
    return each


def log(op: Op[Spec, Args], name: str, why: str) -> None:
    """Reports a choice on standard error under `JAXOPS_LOG=1`."""
    if flag("JAXOPS_LOG"):
        print(f"jaxops: {op.name} takes {name!r} ({why})", file=sys.stderr)


def _named(op: Op[Spec, Args], name: str) -> Implementation[Spec, Args]:
    return next(each for each in op.implementations if each.backend.name == name)


def _obstacle(
    implementation: Implementation[Spec, Args], spec: Spec, target: Target, args: Args
) -> str | None:
    if reason := implementation.backend.unavailable(target):
        return reason
    lack = implementation.lacks(spec, target, args)
    return lack and f"it lacks {lack}"


def _refusal(op: Op[Spec, Args], name: str, reason: str) -> ValueError:
    return ValueError(
        f"{op.name} cannot use implementation={name!r}: {reason}. Pass implementation=None or 'xla'"
    )
