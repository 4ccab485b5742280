"""Tells whether the code of a model has changed."""

import functools
import types
from collections.abc import Iterable, Iterator

from ._fingerprints import _essence, _is_users, _members
from ._passes import checksum


def name_with_code(model: object, parts: Iterable[object]) -> str:
    """Its name in a run's folder, so that an earlier version's results are not passed off as its own.

    The `parts` are the functions and objects that compute it. A resume takes the folder's word for the name, so a
    run can go on once an exception has been mended.
    """
    code = tuple(piece for part in parts for piece in _pieces(part))
    return f"{type(model).__name__}, code {checksum(map(repr, _essence(code, set())))}"


def _pieces(part: object) -> Iterator[object]:
    if isinstance(part, functools.partial):
        yield from (*_pieces(part.func), *part.args, *part.keywords.values())
    elif isinstance(part, types.FunctionType | types.MethodType | types.BuiltinFunctionType):
        yield part if _is_users(part.__module__) else part.__qualname__
    elif owners := [owner for owner in type(part).__mro__ if _is_users(owner.__module__)]:
        yield from map(_members, owners)
        # Such as a factor, or the function of an activation.
        for value in getattr(part, "__dict__", {}).values():
            yield from _pieces(value) if isinstance(value, types.FunctionType | types.BuiltinFunctionType) else [value]
