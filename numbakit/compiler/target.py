"""The vector registers of the CPU that Numba compiles for."""

import functools
import re
from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding
from numba import config
from numba.core.codegen import get_host_cpu_features

from numbakit.compiler.building import once


class VectorUnit(NamedTuple):
    name: str
    register_bytes: int
    registers: int
    constraint: str = ""  # that names any of them in inline assembly


AVX512 = VectorUnit("AVX-512", 64, 32, "v")
AVX = VectorUnit("AVX/AVX2", 32, 16, "x")
NEON = VectorUnit("NEON", 16, 32, "w")
GENERIC = VectorUnit("generic", 16, 16)


class ByteShuffle(NamedTuple):
    """An instruction that picks the bytes of a register by numbers known only at run time."""

    intrinsic: str
    width: int
    masks_bytes: bool  # whether storing only some bytes of a register is fast too


VPERMB = ByteShuffle("llvm.x86.avx512.permvar.qi.512", 64, True)
PSHUFB = ByteShuffle("llvm.x86.ssse3.pshuf.b.128", 16, False)
TBL = ByteShuffle("llvm.aarch64.neon.tbl1.v16i8", 16, False)
NO_SHUFFLE = ByteShuffle("", 0, False)


class ByteDots(NamedTuple):
    """A way to add the dot products of four bytes to each 32-bit lane."""

    name: str
    weight_offset: int  # x86 needs one side unsigned


VNNI, PAIRS = ByteDots("VNNI", 128), ByteDots("vpmaddubsw", 128)
SDOT, SHIFTS = ByteDots("sdot", 0), ByteDots("generic", 0)

_PROBE = """
define void @probe(ptr %floats, ptr %bytes) {{
  %x = load <16 x float>, ptr %floats
  %twice = fadd <16 x float> %x, %x
  store <16 x float> %twice, ptr %floats
  %b = load <64 x i8>, ptr %bytes
  %mixed = shufflevector <64 x i8> %b, <64 x i8> poison, <64 x i32> <{order}>
  store <64 x i8> %mixed, ptr %bytes
  ret void
}}
define i32 @dots(ptr %first, ptr %second) {{
  %a = load <64 x i8>, ptr %first
  %b = load <64 x i8>, ptr %second
  %sum = add <64 x i8> %a, %b
  store <64 x i8> %sum, ptr %first
  %unsigned = zext <64 x i8> %a to <64 x i32>
  %signed = sext <64 x i8> %b to <64 x i32>
  %mixed = mul <64 x i32> %unsigned, %signed
  %total = call i32 @llvm.vector.reduce.add.v64i32(<64 x i32> %mixed)
  ret i32 %total
}}
define i32 @signed_dots(<16 x i8> %a, <16 x i8> %b) {{
  %first = sext <16 x i8> %a to <16 x i32>
  %second = sext <16 x i8> %b to <16 x i32>
  %products = mul <16 x i32> %first, %second
  %total = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %total
}}
define <8 x float> @halves(<8 x half> %halves) {{
  %floats = fpext <8 x half> %halves to <8 x float>
  ret <8 x float> %floats
}}
declare i32 @llvm.vector.reduce.add.v64i32(<64 x i32>)
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
""".format(order=", ".join(f"i32 {n * 37 % 64}" for n in range(64)))


def cpu_name() -> str:
    return str(config.CPU_NAME or binding.get_host_cpu_name())


def needs_led_stores() -> bool:
    """Whether a run of stores gains by prefetching and aligning. A Zen loses up to 30% by it."""
    return not cpu_name().startswith("znver")


def is_x86() -> bool:
    return binding.get_process_triple().startswith("x86_64")


def is_arm() -> bool:
    return binding.get_process_triple().startswith(("aarch64", "arm64"))


def target_machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = config.CPU_FEATURES
    if features is None:
        features = "" if config.CPU_NAME else get_host_cpu_features()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(cpu_name(), features, jit=True)


@once
def _probe_assembly() -> str:
    """Ask LLVM what it would use, since a CPU's name implies features that no list shows."""
    return str(target_machine().emit_assembly(binding.parse_assembly(_PROBE)))


@functools.cache
def vector_unit() -> VectorUnit:
    if is_arm():
        return NEON
    return AVX512 if "zmm" in _probe_assembly() else AVX if "ymm" in _probe_assembly() else GENERIC


@functools.cache
def byte_shuffle() -> ByteShuffle:
    if is_arm():
        return TBL
    if "vpermb" in _probe_assembly():
        return VPERMB
    return PSHUFB if "pshufb" in _probe_assembly() else NO_SHUFFLE


@functools.cache
def byte_dots() -> ByteDots:
    if re.search(r"\ssdot\b", _probe_assembly()):
        return SDOT
    if "vpdpbusd" in _probe_assembly():
        return VNNI
    register = "zmm" if vector_unit() is AVX512 else "ymm"
    return PAIRS if re.search(f"vpaddb.*{register}", _probe_assembly()) else SHIFTS


@functools.cache
def converts_halves() -> bool:
    return is_arm() or "vcvtph2ps" in _probe_assembly()


def lanes(dtype: np.dtype) -> int:
    """How many elements one register holds."""
    return vector_unit().register_bytes // dtype.itemsize
