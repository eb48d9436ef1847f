"""Machine code from emitted IR: cached on disk, and loaded for good or for as long as it is used.

A `name` must identify the code. Callers must hold the compiler's lock.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import binding, ir

from numbakit.compiler import cache, target
from numbakit.compiler.emitting import Function

_machine = functools.cache(target.target_machine)


def _new_engine() -> Any:
    return binding.create_mcjit_compiler(binding.parse_assembly(""), target.target_machine())


def parsed(module: Any) -> Any:
    result = binding.parse_assembly(str(module))
    result.triple = _machine().triple
    result.verify()
    return result


def _load(engine: Any, name: str, write: Callable[[], Any]) -> None:
    if (code := cache.read_entry(name)) is None:
        cache.write_entry(name, code := _machine().emit_object(parsed(write())))
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()


_addresses: dict[str, int] = {}
_lasting_engine = functools.cache(_new_engine)


def lasting_function(name: str, write: Callable[[], Function]) -> int:
    """Its address."""
    if name not in _addresses:
        _load(_lasting_engine(), name, lambda: write().finish())
        _addresses[name] = _lasting_engine().get_function_address(name)
    return _addresses[name]


class _Lease:
    """While it lives, an engine's code stays."""


class _Address(int):
    lease: _Lease


# No finalizer frees an engine: one could swallow Ctrl-C, or enter LLVM at any moment.
_engines: list[tuple[weakref.ref[_Lease], Any]] = []


def freeable_functions(
    name: str, symbols: Iterable[str], write: Callable[[Any], None]
) -> list[int]:
    """The addresses of those that `write` puts in a module. The code lives while any does."""

    def module() -> Any:
        write(own := ir.Module(name))
        return own

    _engines[:] = [pair for pair in _engines if pair[0]() or pair[1].close()]
    engine, lease = _new_engine(), _Lease()
    _engines.append((weakref.ref(lease), engine))
    _load(engine, name, module)
    addresses = [_Address(engine.get_function_address(symbol)) for symbol in symbols]
    for address in addresses:
        address.lease = lease
    return list(addresses)
