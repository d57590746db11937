"""Compiles for a GPU on a machine that has none. It needs the CUDA plugin, but no driver."""

import functools
import importlib.util
import os
import pathlib
import re
import string
import tempfile
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

AVAILABLE = any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13))

# Compute capability, multiprocessors, and the most shared memory that a block can have.
GPUS = {
    "H100": ("major: 9 feature_extension: ACCELERATED_FEATURES", 132, 232448),
    "A100": ("major: 8", 108, 166912),
    "RTX 5090": ("major: 12 feature_extension: ACCELERATED_FEATURES", 170, 101376),
}
_TARGET = """
  platform_name: "CUDA"  device_description_str: "NVIDIA $name"
  runtime_version { major: 13 }  dnn_version_info { major: 9 minor: 12 }
  gpu_device_info {
    cuda_compute_capability { $capability }
    core_count: $cores  fpus_per_core: 128  clock_rate_ghz: 1.98
    threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
    registers_per_core_limit: 65536  registers_per_block_limit: 65536
    shared_memory_per_block: 49152  shared_memory_per_block_optin: $shared
    shared_memory_per_core: $shared_in_all  l2_cache_size: 52428800
    block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
    memory_bandwidth: 3350000000000  device_memory_size: 80000000000
  }"""


class Program(NamedTuple):
    """XLA's optimized program, and the PTX and spilled bytes of the kernels new to this process."""

    hlo: str
    ptx: list[str]
    spills: list[int]
    temporary_bytes: int

    def kernels(self, name=""):
        """How many calls there are of Pallas kernels with such a name."""
        return sum('"mosaic_gpu' in line and name in line for line in self.hlo.splitlines())


@functools.cache
def _mesh(count, gpu="H100"):
    capability, cores, shared = GPUS[gpu]
    target = string.Template(_TARGET).substitute(
        name=gpu, capability=capability, cores=cores, shared=shared, shared_in_all=shared + 1024
    )
    with mock.patch.dict(os.environ, JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1"):
        topology = topologies.get_topology_desc(
            platform="cuda", target_config=target, topology=f"1x1x{count}"
        )
    return jax.sharding.Mesh(np.array(topology.devices), ("d",))


def _lower(function, operands, mesh, specs=None):
    arguments = [
        jax.ShapeDtypeStruct(*operand, sharding=jax.NamedSharding(mesh, spec))
        for operand, spec in zip(operands, specs or [jax.P()] * len(operands))
    ]
    return jax.jit(function).lower(*arguments)


def xla_output(function, *operands, gpu, options=None):
    """XLA's optimized program for one of `GPUS`, and the PTX that XLA itself emits for it."""
    with tempfile.TemporaryDirectory() as folder:
        dump = {"xla_dump_to": folder, "xla_dump_emitter_re": "llvm|ptx", **(options or {})}
        # While it dumps, MLIR takes a stack trace for each remark, at seconds apiece.
        with mock.patch.dict(os.environ, LLVM_DISABLE_SYMBOLIZATION="1"):
            hlo = _lower(function, operands, _mesh(1, gpu)).compile(dump).as_text()
        return hlo, "\n".join(path.read_text() for path in pathlib.Path(folder).glob("*.ptx"))


def compile_for_h100(function, *operands, specs=None):
    """Compiles `function` for (shape, dtype) operands: on one GPU, or on two given `specs`."""
    lowered = _lower(function, operands, _mesh(2 if specs else 1), specs)
    with tempfile.TemporaryDirectory() as folder:
        with mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder):
            compiled = lowered.compile()
        read = lambda pattern: [path.read_text() for path in pathlib.Path(folder).glob(pattern)]
        spills = re.findall(r"(\d+) bytes spill stores", "".join(read("*.ptxas")))
        temporaries = compiled.memory_analysis().temp_size_in_bytes
        return Program(compiled.as_text(), read("*.ptx"), list(map(int, spills)), temporaries)


def narrow_products(hlo):
    """The operand types of each of XLA's 8-bit products, which cuBLAS or Triton will compute."""
    found = []
    for computation in hlo.split("\n\n"):
        types = dict(re.findall(r"(%[\w.-]+) = (\w+)\[", computation))
        calls = re.findall(
            r" (?:dot|custom-call(?=.*__cublas))\((%[\w.-]+), (%[\w.-]+)", computation
        )
        found += [tuple(sorted(types[name] for name in call)) for call in calls]
    return sorted(pair for pair in found if set(pair) <= {"s8", "f8e4m3fn", "f8e5m2"})
