"""Compiles for an H100 on a machine that has none. It needs the CUDA plugin, but no driver."""

import functools
import importlib.util
import os
import pathlib
import re
import tempfile
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

AVAILABLE = any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13))

_H100 = """
  platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"
  runtime_version { major: 13 }  dnn_version_info { major: 9 minor: 12 }
  gpu_device_info {
    cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
    core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
    threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
    registers_per_core_limit: 65536  registers_per_block_limit: 65536
    shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
    shared_memory_per_core: 233472  l2_cache_size: 52428800
    block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
    memory_bandwidth: 3350000000000  device_memory_size: 80000000000
  }"""


class Program(NamedTuple):
    """XLA's optimized program, and the PTX and spilled bytes of the kernels new to this process."""

    hlo: str
    ptx: list[str]
    spills: list[int]

    def kernels(self, name=""):
        """How many calls there are of Pallas kernels with such a name."""
        return sum('"mosaic_gpu' in line and name in line for line in self.hlo.splitlines())


@functools.cache
def _mesh(count):
    with mock.patch.dict(os.environ, JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1"):
        topology = topologies.get_topology_desc(
            platform="cuda", target_config=_H100, topology=f"1x1x{count}"
        )
    return jax.sharding.Mesh(np.array(topology.devices), ("d",))


def compile_for_h100(function, *operands, specs=None):
    """Compiles `function` for (shape, dtype) operands: on one GPU, or on two given `specs`."""
    mesh = _mesh(2 if specs else 1)
    arguments = [
        jax.ShapeDtypeStruct(*operand, sharding=jax.NamedSharding(mesh, spec))
        for operand, spec in zip(operands, specs or [jax.P()] * len(operands))
    ]
    lowered = jax.jit(function).lower(*arguments)
    with tempfile.TemporaryDirectory() as folder:
        with mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder):
            hlo = lowered.compile().as_text()
        read = lambda pattern: [path.read_text() for path in pathlib.Path(folder).glob(pattern)]
        spills = re.findall(r"(\d+) bytes spill stores", "".join(read("*.ptxas")))
        return Program(hlo, read("*.ptx"), list(map(int, spills)))
