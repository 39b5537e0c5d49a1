"""A process of test_sharded_kernels.py: a sharded step on each kernel, with a persistent cache."""

import collections
import functools
import sys

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from tests.backend import programs


def loss(implementation, params, x):
    return (jaxops.rnn(CONFIG, params, x, implementation=implementation)[0] ** 2).sum()


CONFIG = jaxops.RnnConfig("gru", 3, 4)

if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_compilation_cache_dir", sys.argv[1])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    events = collections.Counter()
    jax.monitoring.register_event_listener(lambda name, **_: events.update([name]))
    shapes = jax.eval_shape(lambda: jaxops.init_rnn(jax.random.key(0), CONFIG))
    params = jax.tree.map(lambda each: np.full(each.shape, 0.1, each.dtype), shapes)
    mesh = jax.make_mesh((2,), ("rows",), (AxisType.Auto,))
    x = np.linspace(-1, 1, 24, dtype=np.float32).reshape(4, 2, 3)
    x = jax.device_put(x, NamedSharding(mesh, P("rows")))
    for name in ("native", "cuda"):
        events.clear()
        program = jax.jit(functools.partial(loss, name)).lower(params, x).compile()
        assert programs.kernel_calls(program, name)
        print(events["/jax/compilation_cache/cache_hits"], float(program(params, x)))
