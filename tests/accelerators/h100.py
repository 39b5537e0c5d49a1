"""H100 devices that XLA can compile for on a machine with no GPU."""

import functools

from jax.experimental import topologies

# The 80 GB SXM card.
_CHIP = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_core": 228 * 2**10,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "threads_per_block_limit": 1024,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
}

_TARGET_CONFIG = f"""
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info {{ major: 9 minor: 10 }}
gpu_device_info {{ {" ".join(f"{name}: {value}" for name, value in _CHIP.items())} }}
"""


@functools.cache
def devices(count=1):
    """Returns `count` described devices of one host. They compile programs but cannot run them."""
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=_TARGET_CONFIG, topology=f"1x1x{count}"
    )
    return tuple(topology.devices)
