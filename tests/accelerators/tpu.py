"""TPU v5e devices that XLA can compile for on a machine with no TPU."""

import functools
import socket

from jax.experimental import topologies


def devices(count=1):
    """Returns up to 8 described devices of one slice. They compile programs but cannot run them."""
    if not 1 <= count <= 8:
        raise ValueError(f"the described slice has 1 to 8 devices; got count={count}")
    # Describing a TPU loads libtpu, which may ask a cloud metadata server about its host.
    interfaces = sorted({name for _, name in socket.if_nameindex()} - {"lo"})
    if interfaces:
        raise RuntimeError(
            f"libtpu is only loaded in a process with no network, and this one has {interfaces}. "
            "Use tests/accelerators/run.sh"
        )
    return _slice()[:count]


@functools.cache
def _slice():
    return tuple(topologies.get_topology_desc("v5e:2x4", "tpu").devices)
