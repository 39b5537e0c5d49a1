"""Heavy packages are imported only when they are first needed."""

from tests.support import in_a_new_process


def test_only_what_is_used_is_imported():
    script = """
import sys, jaxops

jaxops.interop.rnn_from_torch
config = jaxops.CudnnConvBackendConfig()
from jaxops import *

frameworks = {"flax", "keras", "onnx", "safetensors", "torch"}
print(*(frameworks | {"google.protobuf", "jax.experimental.pallas"}) & set(sys.modules))
config.to_bytes()
assert "google.protobuf" in sys.modules
"""
    assert not in_a_new_process(script).split()
