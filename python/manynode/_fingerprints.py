"""Tells whether a strategy's code, or what it keeps on itself, has changed."""

import collections
import random
import sys
import types
import zlib
from collections.abc import Collection, Iterator

from ._strategy import Communication, Strategy

DEEPEST = 4
# A snapshot is taken in every step, so it has only some of a large array's values.
MOST_VALUES = 4096


def snapshot(value: object, depth: int = 0) -> object:
    """Equals that of the same value later, unless that has been changed in place."""
    if isinstance(value, int | float | str | frozenset | None):
        return repr(value)
    if depth == DEEPEST or isinstance(value, type | types.ModuleType):
        return id(value)
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(value, numpy.ndarray):
        return id(value), value.flat[:: 1 + value.size // MOST_VALUES].tobytes()
    if hasattr(value, "bit_generator"):
        return repr(value.bit_generator.state)
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, dict):
        return [(key, snapshot(item, depth + 1)) for key, item in value.items()]
    if isinstance(value, list | tuple | set | collections.deque):
        return [snapshot(item, depth + 1) for item in value]
    # A library's object, such as a logger, may keep caches.
    is_looked_into = isinstance(value, types.SimpleNamespace) or _is_users(type(value).__module__)
    return id(value), snapshot(getattr(value, "__dict__", None), depth + 1) if is_looked_into else None


def code_checksum(strategy: object, settings: Collection[str]) -> str:
    """Of its classes and what they use, so that a folder does not pass off an earlier version's results as its own."""
    owners = [it for it in type(strategy).__mro__ if it not in (Communication, *Strategy.__mro__)]
    seen = {id(owner) for owner in owners}
    members = [it for owner in [*owners, strategy] for it in _members(owner, settings)]
    return f"{zlib.crc32(repr(list(_essence(tuple(members), seen))).encode()):08x}"


def _members(owner: object, others: Collection[str] = ()) -> tuple[object, ...]:
    def counts(name: str) -> bool:
        return name not in others and (name in ("__post_init__", "__call__") or not name.startswith("__"))

    return tuple(value for name, value in sorted(vars(owner).items()) if counts(name))


def _essence(value: object, seen: set[int]) -> Iterator[object]:
    """Code without its place in a file, and constants. Lists and dicts may hold what a hook has recorded."""
    if isinstance(value, int | float | str):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _essence(item, seen)
    elif isinstance(value, staticmethod | classmethod | types.MethodType):
        yield from _essence(value.__func__, seen)
    elif isinstance(value, property):
        yield from _essence(value.fget, seen)
    elif isinstance(value, types.CodeType):
        yield from (value.co_code, value.co_names)
        yield from _essence(value.co_consts, seen)
    elif isinstance(value, types.FunctionType | type) and id(value) not in seen:
        seen.add(id(value))
        yield from _essence(_members(value) if isinstance(value, type) else _used_by(value), seen)


def _used_by(function: types.FunctionType) -> tuple[object, ...]:
    """Its code, its defaults, and the values of the user's own that it names."""
    names = sorted(_names_in(function.__code__))
    named = [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        try:
            named.append(cell.cell_contents)
        except ValueError:
            # The variable has no value yet.
            continue
    modules = [it for it in named if isinstance(it, types.ModuleType) and _is_users(it.__name__)]
    named += [vars(module).get(name) for module in modules for name in names]
    own = [it for it in named if not isinstance(it, types.FunctionType | type) or _is_users(it.__module__)]
    return (function.__code__, function.__defaults__, *(function.__kwdefaults__ or {}).values(), *own)


def _names_in(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(it) for it in code.co_consts if isinstance(it, types.CodeType)))


def _is_users(module: str | None) -> bool:
    """Whether it is neither Python's nor an installed package's."""
    package = (module or "").partition(".")[0]
    if package == "__main__":
        return True
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package not in sys.stdlib_module_names and package != "manynode" and "-packages" not in file
