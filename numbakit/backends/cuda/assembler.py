"""From PTX to machine code, since a driver refuses PTX from a toolkit newer than itself."""

import ctypes
import functools
from ctypes import byref, c_char_p, c_size_t, c_uint, c_void_p
from importlib import metadata
from typing import Any

from cuda import pathfinder

_PTX_INPUT = 2


@functools.cache
def _library() -> Any:
    """The wheel's nvJitLink. NVIDIA's bindings take any that is loaded, as CUDA 12's may be."""
    for wheel in metadata.distributions(name="nvidia-nvjitlink"):
        for file in wheel.files or ():
            if file.match("libnvJitLink.so.*") or file.match("nvJitLink*.dll"):
                return ctypes.CDLL(str(file.locate()))
    return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("nvJitLink").abs_path)


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"nvJitLink{name}")(*arguments):
        raise RuntimeError(f"nvJitLink{name} failed with status {status}, in {_library()._name}")


def version() -> tuple[int, int]:
    major, minor = c_uint(), c_uint()
    _call("Version", byref(major), byref(minor))
    return major.value, minor.value


def _output(linker: c_void_p, name: str) -> bytes:
    size = c_size_t()
    _call(f"Get{name}Size", linker, byref(size))
    output = ctypes.create_string_buffer(size.value)
    _call(f"Get{name}", linker, output)
    return output.raw


def assemble(ptx: str, capability: tuple[int, ...]) -> tuple[bytes, str]:
    """The cubin, and the assembler's log."""
    options = b"-arch=sm_%d%d" % capability, b"-verbose", b"-no-cache"
    linker, source = c_void_p(), ptx.encode() + b"\0"
    _call("Create", byref(linker), len(options), (c_char_p * len(options))(*options))
    try:
        _call("AddData", linker, _PTX_INPUT, source, c_size_t(len(source)), b"kernel")
        _call("Complete", linker)
        return _output(linker, "LinkedCubin"), _output(linker, "InfoLog").decode()
    finally:
        _call("Destroy", byref(linker))
