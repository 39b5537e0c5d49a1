"""`pin_conv_algorithms`: forcing cuDNN's algorithms through XLA's autotune file."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaxops._src.conv.cudnn import hlo, schema
from jaxops._src.conv.cudnn.call import ConvCall
from jaxops._src.conv.cudnn.config import CudnnConvBackendConfig
from jaxops._src.conv.cudnn.pasted import PastedText
from jaxops._src.conv.cudnn.textproto import Field, TextProto

_ENTRIES = ("results", "convs")  # "convs" in the oldest files
# The members of a result's `oneof`: it may hold only one.
_CHOICES = (
    "algorithm",
    "conv",
    "cuda_conv_plan",
    "other",
    "gemm",
    "triton",
    "custom_kernel_fusion",
)
_ALGORITHM_KEYS = {name for name, _ in schema.MESSAGES["Algorithm"].values()}


def pin_conv_algorithms(
    autotune_text: str, choose: Callable[[ConvCall], CudnnConvBackendConfig | None]
) -> str:
    """Rewrites XLA's autotune file, the only way that JAX can force a cuDNN algorithm.

    XLA writes the file on a GPU under `--xla_gpu_dump_autotune_results_to=FILE.textproto`, and
    obeys it under `--xla_gpu_load_autotune_results_from=FILE.textproto`.

    Args:
        autotune_text: The text of that file.
        choose: Called with each convolution in it, whose `config` has the algorithm that the
            file now holds. Returns None to keep that, or a config whose `algorithm`,
            `tensor_ops_enabled`, `tuning_knobs`, `workspace_size` and `is_cudnn_frontend`
            replace it. XLA gives the algorithm no scratch memory without a `workspace_size`.

    Returns:
        The new text. Other entries, comments and layout are as they were.

    Raises:
        ValueError: The text is cut off, malformed or nested more than 32 deep, or `choose` asks
            for other scales or another activation, which the file cannot change.

    Example:
        >>> text = '''version: 3
        ... results {
        ...   hlo: 'f32[1,6,4] custom-call(x, w), custom_call_target="__cudnn$convForward"'
        ...   result { algorithm { algo_id: 5 } }
        ... }'''
        >>> engine = jaxops.CudnnConvBackendConfig(algorithm=28)
        >>> jaxops.pin_conv_algorithms(text, lambda call: engine).splitlines()[3]
        '  result { algorithm { algo_id: 28 math_type: TENSOR_OP_MATH } }'
    """
    file = TextProto("autotune_text", autotune_text)
    if not callable(choose):
        raise TypeError(
            f"choose must be a function from a ConvCall to a config or None, got "
            f"{type(choose).__name__}; to pin one config everywhere, pass lambda call: config"
        )
    pieces, copied_to, is_autotune_file = [], 0, False
    for entry in file.fields():
        is_autotune_file |= entry.name in ("version", *_ENTRIES)
        call = _read_call(file, entry) if entry.name in _ENTRIES else None
        if call is None or (chosen := choose(call)) is None:
            continue
        algorithm = _check_choice(file, entry, call, chosen)
        if algorithm != _algorithm_of(call.config):
            start, end, new = _edit(file, entry, algorithm)
            pieces += [autotune_text[copied_to:start], new]
            copied_to = end
    if not is_autotune_file:
        raise file.error(
            0,
            "found neither version nor results; pass the text of the file that XLA writes under "
            "--xla_gpu_dump_autotune_results_to=FILE.textproto",
        )
    return "".join(pieces) + autotune_text[copied_to:]


def _only(file: TextProto, parent: Field | None, *names: str) -> Field | None:
    fields = parent.named(*names) if parent else []
    if len(fields) > 1:
        problem = f"{fields[1].name} repeats the {fields[0].name} before it; keep one"
        raise file.error(fields[1].start, problem)
    return fields[0] if fields else None


def _read_call(file: TextProto, entry: Field) -> ConvCall | None:
    key = _only(file, entry, "hlo")
    if key is None:
        raise file.error(entry.start, "this entry has no hlo")
    text = file.parse(key, "Entry").hlo
    try:
        calls = hlo.read_calls(PastedText("in this entry's hlo", text))
    except ValueError as error:
        raise file.error(key.start, str(error)) from None
    if not calls:
        return None
    if len(calls) > 1:
        raise file.error(key.start, f"an entry's hlo must be one convolution, got {len(calls)}")

    result = _only(file, entry, "result")
    if result and result.children is None:
        raise file.error(result.start, "result must be a message in braces")
    choice = _only(file, result, *_CHOICES)
    message = file.parse(choice, "Result") if choice else schema.new_message("Result")
    algorithm = schema.read_algorithm(message.algorithm)
    if message.HasField("conv"):
        algorithm["algorithm"] = message.conv.algorithm
        algorithm["tensor_ops_enabled"] = message.conv.tensor_ops_enabled
    return dataclasses.replace(calls[0], config=dataclasses.replace(calls[0].config, **algorithm))


def _algorithm_of(config: CudnnConvBackendConfig) -> schema.Fields:
    return {name: getattr(config, name) for name in schema.ALGORITHM_FIELDS}


def _check_choice(file: TextProto, entry: Field, call: ConvCall, chosen: Any) -> schema.Fields:
    if not isinstance(chosen, CudnnConvBackendConfig):
        raise TypeError(
            f"choose must return a CudnnConvBackendConfig or None, got {chosen!r:.80}; for "
            "engine n, return CudnnConvBackendConfig(algorithm=n)"
        )
    for field in dataclasses.fields(chosen):
        name, value = field.name, getattr(chosen, field.name)
        current = getattr(call.config, name)
        unset = (field.default, schema.PROTO_DEFAULTS.get(name, field.default))
        if name not in schema.ALGORITHM_FIELDS and value != current and value not in unset:
            raise file.error(
                entry.start,
                f"choose returned {name}={value!r} for a call that has {current!r}, but an "
                "autotune file sets only the algorithm; give that config to conv, and here "
                "return dataclasses.replace(call.config, algorithm=...)",
            )
    return _algorithm_of(chosen)


def _edit(file: TextProto, entry: Field, algorithm: schema.Fields) -> tuple[int, int, str]:
    """Returns the span of the text to replace, and its replacement."""
    from google.protobuf import text_format

    message = schema.new_message("Algorithm")
    schema.write_algorithm(algorithm, message)
    parts = [text_format.MessageToString(message, as_one_line=True)]
    result = _only(file, entry, "result")
    choice = _only(file, result, *_CHOICES)
    if choice and choice.name == "algorithm":  # keep the fields of a newer XLA
        kept = (child for child in choice.children or () if child.name not in _ALGORITHM_KEYS)
        parts += [file.text[child.start : child.end] for child in kept]
    new = " ".join(filter(None, ["algorithm {", *parts, "}"]))
    if choice:
        return choice.start, choice.end, new
    if result:
        return result.end - 1, result.end - 1, f" {new} "
    return entry.end - 1, entry.end - 1, f" result {{ {new} }} "
