"""ONNX nodes. ONNX Runtime is also the outside oracle for the options that PyTorch lacks."""

import numpy as np
import pytest

import jaxops
from jaxops import interop
from tests.support import assert_close, normal

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

T, ROWS, IN, H = 5, 3, 2, 4
INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")


def draw(op_type, direction="forward", without=()):
    rng, count = np.random.default_rng(0), 1 + (direction == "bidirectional")
    width = {"LSTM": 4, "GRU": 3, "RNN": 1}[op_type] * H
    shapes = {"X": (T, ROWS, IN), "W": (count, width, IN), "R": (count, width, H)}
    shapes |= {"B": (count, 2 * width), "initial_h": (count, ROWS, H)}
    if op_type == "LSTM":
        shapes |= {"initial_c": (count, ROWS, H), "P": (count, 3 * H)}
    feeds = {name: normal(rng, *shape, scale=0.7) for name, shape in shapes.items()}
    feeds["sequence_lens"] = np.array([2, 5, 1], np.int32)
    return {name: array for name, array in feeds.items() if name not in without}


def run_onnx(op_type, feeds, **attributes):
    """ONNX Runtime's outputs, and the attributes as they are read back from the node."""
    helper, count = onnx.helper, 8 if op_type == "LSTM" else 6
    outputs = ["Y", "Y_h", "Y_c"][: 3 if op_type == "LSTM" else 2]
    inputs = [name if name in feeds else "" for name in INPUTS[:count]]
    node = helper.make_node(op_type, inputs, outputs, hidden_size=H, **attributes)
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for name, a in feeds.items()
    ]
    results = [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, None) for n in outputs]
    graph = helper.make_graph([node], "rnn", declared, results)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    runtime = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    read = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    return runtime.run(None, feeds), read


def run_jaxops(op_type, feeds, attributes, implementation=None):
    config, params = interop.rnn_from_onnx(op_type, *map(feeds.get, "WRBP"), **attributes)
    y, state = jaxops.rnn(
        config,
        params,
        feeds["X"],
        jaxops.RnnState(feeds["initial_h"], feeds.get("initial_c")),
        lengths=feeds["sequence_lens"],
        time_major=True,
        implementation=implementation,
    )
    return y.reshape(T, ROWS, -1, H).swapaxes(1, 2), state


@pytest.mark.parametrize("implementation", ["reference", "xla"])
@pytest.mark.parametrize(
    ("op_type", "without", "attributes"),
    [
        ("LSTM", "", {"direction": "bidirectional"}),
        ("LSTM", "P", {"direction": "reverse", "input_forget": 0, "layout": 0}),
        ("GRU", "", {"direction": "bidirectional", "activations": ["Sigmoid", "Tanh"] * 2}),
        ("GRU", "", {"direction": "reverse", "linear_before_reset": 1}),
        ("RNN", "", {"direction": "bidirectional", "activations": ["Relu", "Relu"]}),
        ("RNN", "B", {"activations": ["Tanh", "Tanh"]}),
    ],
)
def test_against_onnx_runtime(op_type, without, attributes, implementation):
    feeds = draw(op_type, attributes.get("direction"), [without])
    expected, read = run_onnx(op_type, feeds, **attributes)
    assert_close(run_jaxops(op_type, feeds, read, implementation), expected)


def test_the_fix_offered_for_input_forget_works():
    feeds = draw("LSTM", "bidirectional")
    expected, read = run_onnx("LSTM", feeds, direction="bidirectional", input_forget=1)
    with pytest.raises(ValueError, match=r"input_forget=1.*minus the input gate's"):
        run_jaxops("LSTM", feeds, read)
    for name, start in [("W", 0), ("R", 0), ("P", 0), ("B", 0), ("B", 4 * H)]:
        gates = feeds[name][:, start:]
        gates[:, 2 * H : 3 * H] = -gates[:, :H]
    del read["input_forget"]
    assert_close(run_jaxops("LSTM", feeds, read), expected)


def test_dtype_is_kept_and_layout_leaves_the_weights_alone():
    weights = [draw("LSTM")[name].astype(np.float16) for name in "WRBP"]
    config, params = interop.rnn_from_onnx(b"LSTM", *weights, layout=1, activation_alpha=[])
    assert config == jaxops.RnnConfig("lstm", IN, H, peephole=True)
    assert {str(each.dtype) for each in params["layer_0"]["forward"].values()} == {"float16"}
    assert_close(params, interop.rnn_from_onnx("LSTM", *weights)[1], 0)


@pytest.mark.parametrize(
    ("op_type", "arguments", "message"),
    [
        ("LSTM", {"clip": 3.0}, "clip=3.0 cannot be reproduced"),
        ("LSTM", {"activations": [b"HardSigmoid", b"Tanh", b"Tanh"]}, "activations=.*HardSigmoid"),
        ("RNN", {"activations": [b"Tanh", b"Relu"]}, "activations=.*cannot be reproduced"),
        ("RNN", {"activation_alpha": [0.1]}, "activation_alpha"),
        ("RNN", {"activation_beta": [0.1]}, "activation_beta"),
        ("LSTM", {"linear_before_reset": 1}, r"no attributes \['linear_before_reset'\]"),
        ("GRU", {"sequence_lens": [1]}, "go to jaxops.rnn"),
        ("GRU", {"layout": 2}, "layout must be 0 or 1"),
        ("GRU", {"direction": b"both"}, "direction must be one of"),
        ("GRU", {"direction": b"bidirectional"}, r"W must have shape \(2, 12, 2\)"),
        ("GRU", {"hidden_size": 3}, "hidden_size=3"),
        ("GRU", {"B": np.ones((1, 12))}, r"B must have shape \(1, 24\)"),
        ("GRU", {"P": np.ones((1, 12))}, "P is an LSTM's peepholes"),
    ],
)
def test_errors_name_the_attribute(op_type, arguments, message):
    feeds = draw(op_type)
    with pytest.raises(ValueError, match=message):
        interop.rnn_from_onnx(op_type, feeds["W"], feeds["R"], **arguments)
