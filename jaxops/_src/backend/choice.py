"""Choosing an implementation: what can be refused at the call, and the rest at lowering."""

import math
import os
import sys
from typing import Any

import jax
from jax.interpreters import mlir

from jaxops._src import checks
from jaxops._src.backend import library
from jaxops._src.backend.op import Implementation, Op, Target


def check_name(op: Op, requested: Any) -> None:
    """Raises unless `requested` is None or names an implementation of `op`."""
    names = [None, "reference", *sorted(each.name for each in op.implementations)]
    checks.check_choice(f"implementation (of {op.name})", requested, names)


def check_support(op: Op, spec: Any, args: Any, requested: str | None) -> None:
    """Raises if the implementation named cannot do this call on any platform."""
    for each in op.implementations:
        if each.name == requested and (reason := each.lacks(spec, args)):
            raise _refusal(op, each.name, f"it lacks {reason}")


def target_of(ctx: mlir.LoweringRuleContext) -> Target:
    """Reads the target from a lowering context."""
    module = ctx.module_context
    platforms = ctx.platforms or module.platforms
    axes: Any = module.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):  # inside shard_map
        sizes = axes.mesh.shape.items()
        devices = math.prod(size for name, size in sizes if name not in axes.manual_axes)
    else:
        devices = axes.num_devices
    platform = platforms[0] if len(platforms) == 1 else "any"
    return Target(platform, devices, module.lowering_parameters.for_export)


def choose(op: Op, spec: Any, args: Any, requested: str | None, target: Target) -> Implementation:
    """The implementation named, or else the fastest that supports the call."""
    if requested is not None:
        if reason := _unavailable(requested, target):
            raise _refusal(op, requested, reason)
        log(op, requested, "it was asked for")
        return next(each for each in op.implementations if each.name == requested)
    passed_over = []
    for each in op.implementations:
        lack = each.lacks(spec, args)
        reason = _unavailable(each.name, target) or (lack and f"it lacks {lack}")
        reason = reason or each.slower(spec, args)
        if not reason:
            break
        passed_over.append(f"not {each.name!r}: {reason}")
    log(op, each.name, "; ".join([f"the fastest on {target.platform}", *passed_over]))
    return each


def interpret_pallas() -> bool:
    """Whether Pallas kernels may run on a CPU, in their (slow) interpreter."""
    return _flag("JAXOPS_PALLAS_INTERPRET")


def log(op: Op, name: str, why: str) -> None:
    """Reports a choice on standard error under `JAXOPS_LOG=1`."""
    if _flag("JAXOPS_LOG"):
        print(f"jaxops: {op.name} takes {name!r} ({why})", file=sys.stderr)


def needs_float32(*arrays: Any) -> str | None:
    """For `Implementation.lacks`: objects to any floating array that is not float32."""
    for array in jax.tree.leaves(arrays):
        if array.dtype != "float32" and jax.dtypes.issubdtype(array.dtype, jax.numpy.floating):
            return f"{array.dtype} (it is float32 only)"
    return None


def _unavailable(name: str, target: Target) -> str | None:
    if name == "xla":
        return None
    if name == "native":
        if target.platform != "cpu":
            return f"it runs on CPU only, and this is compiled for {target.platform}"
        if absent := library.load().absent:
            return absent
    elif target.platform not in ("cuda", "tpu") and not (
        target.platform == "cpu" and interpret_pallas()
    ):
        return (
            f"it runs on NVIDIA GPUs and TPUs, and this is compiled for {target.platform} "
            "(JAXOPS_PALLAS_INTERPRET=1 interprets it on a CPU)"
        )
    if target.exporting:
        return "jax.export cannot carry its kernel"
    if target.devices > 1:
        return "a sharded jit would gather its operands (it runs inside jax.shard_map)"
    return None


def _refusal(op: Op, name: str, reason: str) -> ValueError:
    return ValueError(
        f"{op.name} cannot use implementation={name!r}: {reason}. Pass implementation=None or 'xla'"
    )


def _flag(name: str) -> bool:
    return os.environ.get(name, "0").lower() not in ("", "0", "false")
