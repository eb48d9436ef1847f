"""The installed CUDA toolkit: which drivers and GPUs it serves, and its assembler.

Kernels are assembled here, since a driver refuses PTX from a toolkit newer than itself.
"""

import ctypes
import functools
from ctypes import byref, c_char_p, c_size_t, c_uint, c_void_p
from importlib import metadata
from typing import Any

from cuda import bindings, pathfinder
from cuda.bindings import nvrtc

Capability = tuple[int, int]

MAJOR = int(bindings.__version__.partition(".")[0])  # the extra 'cuda' has 13, and 'cuda12' has 12
LEAST_DRIVER = 580 if MAJOR > 12 else 525
_EXTRA = "cuda" if MAJOR > 12 else "cuda12"
_OLDEST_CAPABILITY = 7, 0  # the first with the acquire and release by which a loop's blocks meet
_PTX_INPUT = 2


def _install(extra: str) -> str:
    return f"install numbakit with its {extra!r} extra" + " in a new environment" * (
        extra != _EXTRA
    )


@functools.cache
def library(name: str) -> Any:
    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib(name).abs_path)
    except pathfinder.DynamicLibNotFoundError:
        raise ImportError(f"NVIDIA's library {name} is missing: {_install(_EXTRA)}") from None


def check_driver(release: int) -> None:
    """`release` is the newest CUDA that the driver knows, as 12040 for 12.4."""
    major, minor = release // 1000, release % 1000 // 10
    if major < MAJOR:
        raise RuntimeError(
            f"the NVIDIA driver is for CUDA {major}.{minor}, but the libraries are for CUDA "
            f"{MAJOR}: install a driver from version {LEAST_DRIVER} on"
            + f", or {_install('cuda12')}"
            * (major == 12)
        )


def architecture_for(capability: Capability, name: str) -> Capability:
    """The newest that this toolkit compiles for, and whose code the GPU `name` runs."""
    library("nvrtc")
    known = [divmod(number, 10) for number in nvrtc.nvrtcGetSupportedArchs()[1]]
    fitting = [each for each in known if (capability[0], 0) <= each <= capability]
    problem = "{} has compute capability {}.{}, ".format(name, *capability)
    if capability < _OLDEST_CAPABILITY:
        raise RuntimeError(problem + "but numbakit needs {}.{}".format(*_OLDEST_CAPABILITY))
    if capability < min(known):
        raise RuntimeError(f"{problem}which CUDA {MAJOR} has dropped: {_install('cuda12')}")
    if not fitting:
        raise RuntimeError(
            f"{problem}which CUDA {version()} does not know: {_install('cuda')}, with the newest "
            "cuda-toolkit"
        )
    return max(fitting)


@functools.cache
def _linker() -> Any:
    """The wheel's nvJitLink. NVIDIA's search takes any that is loaded, as CUDA 12's may be."""
    for wheel in metadata.distributions(name="nvidia-nvjitlink" + "-cu12" * (MAJOR == 12)):
        for file in wheel.files or ():
            if file.match("libnvJitLink.so.*") or file.match("nvJitLink*.dll"):
                return ctypes.CDLL(str(file.locate()))
    return library("nvJitLink")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_linker(), f"nvJitLink{name}")(*arguments):
        raise RuntimeError(f"nvJitLink{name} failed with status {status}, in {_linker()._name}")


def version() -> str:
    major, minor = c_uint(), c_uint()
    _call("Version", byref(major), byref(minor))
    return f"{major.value}.{minor.value}"


def _output(linker: c_void_p, name: str) -> bytes:
    size = c_size_t()
    _call(f"Get{name}Size", linker, byref(size))
    output = ctypes.create_string_buffer(size.value)
    _call(f"Get{name}", linker, output)
    return output.raw


def assemble(ptx: str, capability: Capability) -> tuple[bytes, str]:
    """The cubin, and the assembler's log."""
    options = b"-arch=sm_%d%d" % capability, b"-verbose", b"-no-cache"
    linker, source = c_void_p(), ptx.encode() + b"\0"
    _call("Create", byref(linker), len(options), (c_char_p * len(options))(*options))
    try:
        _call("AddData", linker, _PTX_INPUT, source, c_size_t(len(source)), b"kernel")
        _call("Complete", linker)
        return _output(linker, "LinkedCubin"), _output(linker, "InfoLog").decode()
    except RuntimeError as error:
        log = _output(linker, "ErrorLog").decode().strip("\0\n")
        advice = f"If NVIDIA's libraries are of several releases, {_install(_EXTRA)} afresh"
        raise RuntimeError(f"{error}: {log}\n{advice}") from None
    finally:
        _call("Destroy", byref(linker))
