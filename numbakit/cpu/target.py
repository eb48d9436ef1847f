"""The vector registers of the CPU that Numba compiles for."""

import functools
from typing import NamedTuple

import numpy as np
from llvmlite import binding
from numba import config
from numba.core.codegen import get_host_cpu_features


class VectorUnit(NamedTuple):
    name: str
    register_bytes: int
    registers: int


AVX512 = VectorUnit("AVX-512", 64, 32)
AVX = VectorUnit("AVX/AVX2", 32, 16)
NEON = VectorUnit("NEON", 16, 32)
GENERIC = VectorUnit("generic", 16, 16)

_PROBE = """
define void @twice(ptr %at) {
  %x = load <16 x float>, ptr %at
  %y = fadd <16 x float> %x, %x
  store <16 x float> %y, ptr %at
  ret void
}
"""


@functools.cache
def vector_unit() -> VectorUnit:
    """Ask LLVM which registers it uses, since a CPU's name implies features that no list shows."""
    triple = binding.get_process_triple()
    if triple.startswith(("aarch64", "arm64")):
        return NEON
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = config.CPU_FEATURES
    if features is None:
        features = "" if config.CPU_NAME else get_host_cpu_features()
    machine = binding.Target.from_triple(triple).create_target_machine(
        config.CPU_NAME or binding.get_host_cpu_name(), features
    )
    assembly = machine.emit_assembly(binding.parse_assembly(_PROBE))
    return AVX512 if "zmm" in assembly else AVX if "ymm" in assembly else GENERIC


def lanes(dtype: np.dtype) -> int:
    """How many elements one register holds."""
    return vector_unit().register_bytes // dtype.itemsize
