"""A buffer on the device with a row for each node, and its arithmetic."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

from ._native import Call, Compression, Handle

if TYPE_CHECKING:
    import numpy
    from numpy.typing import ArrayLike, NDArray

Operand: TypeAlias = "Rows | ArrayLike"
Index: TypeAlias = "int | slice | Sequence[int] | tuple[int | slice | Sequence[int], slice]"
Axis: TypeAlias = Literal[0, 1, -1]

CROSSES_NODES = (
    "that would read other nodes' rows for free; use `network.mean`, `network.sum` or `network.all_gather`, "
    "which charge for it"
)
# The kernel for each of NumPy's functions. Those of two operands have a second, for when the rows come last.
UNARY = {
    "absolute": "Abs",
    "sign": "Sign",
    "sqrt": "Sqrt",
    "exp": "Exp",
    "log": "Log",
    "tanh": "Tanh",
    "floor": "Floor",
    "rint": "Round",
}
BINARY = {
    "add": ("Add", "Add"),
    "subtract": ("Subtract", "SubtractFrom"),
    "multiply": ("Multiply", "Multiply"),
    "divide": ("Divide", "DivideInto"),
    "power": ("Power", "Exponent"),
    "maximum": ("Maximum", "Maximum"),
    "minimum": ("Minimum", "Minimum"),
    "less": ("Less", "Greater"),
    "less_equal": ("LessEqual", "GreaterEqual"),
    "greater": ("Greater", "Less"),
    "greater_equal": ("GreaterEqual", "LessEqual"),
    "equal": ("Equal", "Equal"),
    "not_equal": ("NotEqual", "NotEqual"),
}


def _binary(operation: str) -> Callable[[Rows, Operand], Rows]:
    return lambda rows, other: rows._combined(operation, other)


def _in_place(operation: str) -> Callable[[Rows, Operand], Rows]:
    return lambda rows, other: rows._apply(operation, other)


def _unary(operation: str) -> Callable[[Rows], Rows]:
    return lambda rows: rows._combined(operation, 0.0)


class Rows:
    """`[rows, width]` values of `float32` on the device: a row for each node, or one that all nodes have.

    The operators and methods run as kernels, and broadcast as NumPy's do. Their operands are rows, numbers or arrays.
    A comparison gives 1 or 0. Rows serve only during the call of the hook that got or made them.
    """

    __slots__ = ("_call", "_handle", "_is_common", "_is_shared_state", "_whole")

    def __init__(self, call: Call, handle: Handle, *, is_common: bool = False, whole: Rows | None = None) -> None:
        self._call = call
        self._handle = handle
        # Whether every node has all of these rows.
        self._is_common = is_common
        self._is_shared_state = False
        # A slice keeps alive what it is a part of.
        self._whole = whole

    @property
    def shape(self) -> tuple[int, int]:
        """The number of rows, and of values in each."""
        return self._handle.shape

    __add__ = __radd__ = _binary("Add")
    __sub__ = _binary("Subtract")
    __rsub__ = _binary("SubtractFrom")
    __mul__ = __rmul__ = _binary("Multiply")
    __truediv__ = _binary("Divide")
    __rtruediv__ = _binary("DivideInto")
    __pow__ = _binary("Power")
    __rpow__ = _binary("Exponent")
    __iadd__ = _in_place("Add")
    __isub__ = _in_place("Subtract")
    __imul__ = _in_place("Multiply")
    __itruediv__ = _in_place("Divide")
    __ipow__ = _in_place("Power")
    __lt__ = _binary("Less")
    __le__ = _binary("LessEqual")
    __gt__ = _binary("Greater")
    __ge__ = _binary("GreaterEqual")
    __eq__ = _binary("Equal")  # type: ignore[assignment]
    __ne__ = _binary("NotEqual")  # type: ignore[assignment]
    maximum = _binary("Maximum")
    minimum = _binary("Minimum")
    __abs__ = abs = _unary("Abs")
    sign = _unary("Sign")
    sqrt = _unary("Sqrt")
    exp = _unary("Exp")
    log = _unary("Log")
    tanh = _unary("Tanh")
    floor = _unary("Floor")
    round = _unary("Round")

    def __neg__(self) -> Rows:
        return self * -1.0

    def __invert__(self) -> Rows:
        return self._combined("Equal", 0.0)

    def __and__(self, other: Rows) -> Rows:
        return ~(~self).maximum(~other)

    def __or__(self, other: Rows) -> Rows:
        return ~(~self).minimum(~other)

    def copy(self) -> Rows:
        """The same values, which no longer change with these."""
        return self._expanded(self.shape)

    def clip(self, low: Operand | None = None, high: Operand | None = None) -> Rows:
        """Each value, raised to `low` and lowered to `high`."""
        raised = self.copy() if low is None else self.maximum(low)
        return raised if high is None else raised.minimum(high)

    def where(self, condition: Operand, other: Operand) -> Rows:
        """These values where `condition` is not zero, and elsewhere those of `other`."""
        condition = as_rows(self._call, condition)
        return self._combined("KeepIf", condition) + as_rows(self._call, other)._combined("KeepIf", ~condition)

    def compressed(self, compression: Compression) -> Rows:
        """What a receiver would decode, without error feedback. Nothing is sent or charged."""
        return self._like(self._handle.compressed(compression))

    def sum(self, axis: Axis = 1) -> Rows:
        """That of each row, as `[rows, 1]`. Only gathered rows have an `axis` 0, which gives `[1, width]`."""
        return self._like(self._handle.sum_of_rows() if self._is_across(axis) else self._handle.fold("sum"))

    def mean(self, axis: Axis = 1) -> Rows:
        """As `sum`, divided by the number of values."""
        return self.sum(axis) / self.shape[axis]

    def max(self, axis: Axis = 1) -> Rows:
        """As `sum`, for the greatest value."""
        return self._across("Maximum") if self._is_across(axis) else self._like(self._handle.fold("max"))

    def min(self, axis: Axis = 1) -> Rows:
        """As `sum`, for the least value."""
        return self._across("Minimum") if self._is_across(axis) else self._like(self._handle.fold("min"))

    def std(self, axis: Axis = 1) -> Rows:
        """As `sum`, for the standard deviation."""
        return ((self - self.mean(axis)) ** 2).mean(axis).sqrt()

    def norm(self) -> Rows:
        """The Euclidean norm of each row, as `[rows, 1]`."""
        return self._like(self._handle.norms())

    def dot(self, other: Operand) -> Rows:
        """The inner product of each row with that of `other`, as `[rows, 1]`."""
        return (self * other).sum()

    def numpy(self) -> NDArray[numpy.float32]:
        """A copy on the host, for which it waits. In a plan there are no values: see `Fleet.has_values`."""
        import numpy

        return numpy.frombuffer(self._handle.read(), numpy.float32).reshape(self.shape)

    def __float__(self) -> float:
        if self.shape != (1, 1):
            raise ValueError(f"only rows of shape (1, 1) are one number, and these have {self.shape}")
        return float(self.numpy()[0, 0])

    def __bool__(self) -> bool:
        return float(self) != 0

    def __getitem__(self, index: Index) -> Rows:
        """`rows[:, a:b]` is a view of some columns. Of gathered rows, `rows[node]` is a copy of one."""
        nodes, part = self._part(index)
        if isinstance(nodes, numbers.Integral) and self._is_across(0):
            return part._like(part._handle.row(range(self.shape[0])[int(nodes)]))
        if not _is_all(nodes):
            raise IndexError("rows take `[:, a:b]`, or if they are gathered `[node]`; " + CROSSES_NODES)
        return part

    def __setitem__(self, index: Index, values: Operand) -> None:
        """Writes some columns, or the rows of some nodes, which then take their own rows of `values`."""
        import numpy

        nodes, part = self._part(index)
        if not _is_all(nodes):
            is_chosen = numpy.zeros((self.shape[0], 1))
            is_chosen[nodes] = 1
            values = as_rows(self._call, values).where(is_chosen, part)
        part._assign(values, replaces=False)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("rows lie on the device, so an array of them is always a copy")
        return self.numpy().astype(dtype or "float32", copy=False)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        name = ufunc.__name__
        if method == "__call__" and not options:
            if name in UNARY:
                return self._combined(UNARY[name], 0.0)
            if name in BINARY:
                is_first = inputs[0] is self
                return self._combined(BINARY[name][not is_first], inputs[is_first])
        return _on_host(getattr(ufunc, method), inputs, options)

    def __array_function__(
        self, function: Callable[..., Any], types: object, inputs: Sequence[Any], options: Mapping[str, Any]
    ) -> Any:
        if function.__name__ == "where" and len(inputs) == 3:
            return as_rows(self._call, inputs[1]).where(inputs[0], inputs[2])
        return _on_host(function, inputs, options)

    def __repr__(self) -> str:
        return f"<manynode.Rows of shape {self.shape}>"

    def _like(self, handle: Handle) -> Rows:
        return Rows(self._call, handle, is_common=self._is_common)

    def _expanded(self, shape: tuple[int, int]) -> Rows:
        return self._like(self._handle.expanded(*shape))

    def _combined(self, operation: str, other: Operand) -> Rows:
        if isinstance(other, numbers.Real):
            return self.copy()._apply(operation, other)
        other = as_rows(self._call, other)
        shape = (max(self.shape[0], other.shape[0]), max(self.shape[1], other.shape[1]))
        if not (_fits(self.shape, shape) and _fits(other.shape, shape)):
            raise ValueError(f"rows of shapes {self.shape} and {other.shape} do not broadcast")
        return self._expanded(shape)._apply(operation, other)

    def _apply(self, operation: str, other: Operand) -> Self:
        if not isinstance(other, numbers.Real):
            self._handle.apply_rows(operation, self._fitting(other))
        elif operation == "Power" and float(other) == 2:
            self._handle.apply_rows("Multiply", self._handle)
        else:
            self._handle.apply_number(operation, float(other))
        return self

    def _assign(self, values: Operand, *, replaces: bool) -> None:
        self._handle.assign(self._fitting(values), replaces)

    def _fitting(self, values: Operand) -> Handle:
        """Of values that are about to go into these."""
        rows = as_rows(self._call, values)
        if not _fits(rows.shape, self.shape):
            advice = (
                "; `network.mean` of all nodes, or through a server, gives one row"
                if self.shape[0] == 1 < rows.shape[0]
                else ""
            )
            raise ValueError(f"values of shape {rows.shape} do not fit into rows of shape {self.shape}{advice}")
        if not rows._is_common:
            self._become_each_nodes_own()
        return rows._handle

    def _become_each_nodes_own(self) -> None:
        if self._is_shared_state:
            raise ValueError("all nodes have the same of shared state, so it cannot take rows that each has alone")
        if self._whole is not None:
            self._whole._become_each_nodes_own()
        self._is_common = False

    def _is_across(self, axis: object) -> bool:
        if axis not in (0, 1, -1):
            raise ValueError(f"`axis` must be 1, for each row, or 0, not {axis}")
        if axis == 0 and not (self._is_common and (self._whole is None or self._whole._is_common)):
            raise ValueError(CROSSES_NODES)
        return axis == 0

    def _across(self, operation: str) -> Rows:
        result = self[0]
        for row in range(1, self.shape[0]):
            result._apply(operation, self[row])
        return result

    def _part(self, index: Index) -> tuple[Any, Rows]:
        """What an index says of the rows, and the columns that it names."""
        if not isinstance(index, tuple):
            return index, self
        if len(index) != 2 or not isinstance(index[1], slice) or index[1].step not in (None, 1):
            raise IndexError("columns must be a slice without a step, as in `rows[:, a:b]`")
        start, end, _ = index[1].indices(self.shape[1])
        return index[0], Rows(self._call, self._handle.columns(start, end), is_common=self._is_common, whole=self)


def as_rows(call: Call, values: Operand) -> Rows:
    """A number or an array of one or two dimensions goes to the device."""
    if isinstance(values, Rows):
        return values
    import numpy

    array = numpy.asarray(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"rows take rows, numbers and arrays of numbers, not {type(values).__name__}")
    if array.ndim > 2 or array.size == 0:
        raise ValueError(f"rows have one or two dimensions and some values, unlike the shape {array.shape}")
    matrix = numpy.ascontiguousarray(numpy.atleast_2d(array), numpy.float32)
    return Rows(call, call.upload(len(matrix), matrix), is_common=True)


def _fits(shape: tuple[int, int], into: tuple[int, int]) -> bool:
    return all(size in (1, room) for size, room in zip(shape, into, strict=True))


def _is_all(nodes: object) -> bool:
    return nodes is ... or (isinstance(nodes, slice) and nodes == slice(None))


def _goes_across_rows(function: Callable[..., Any], inputs: Sequence[Any], options: Mapping[str, Any]) -> bool:
    """Going by its `axis`, be that named, in its place, or left at its default."""
    if function.__name__ in ("reduce", "accumulate"):
        axis = options.get("axis", 0)
    else:
        try:
            arguments = inspect.signature(function).bind(*inputs, **options)
            arguments.apply_defaults()
            axis = arguments.arguments.get("axis", 1)
        except (TypeError, ValueError):
            axis = options.get("axis", 1)
    return any(it in (None, 0, -2) for it in (axis if isinstance(axis, tuple) else [axis]))


def _on_host(function: Callable[..., Any], inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Gives NumPy arrays in place of rows."""
    outputs = options.get("out")
    if any(isinstance(it, Rows) for it in (outputs if isinstance(outputs, tuple) else [outputs])):
        raise TypeError("NumPy cannot write into rows; assign its result, as in `rows[:] = ...`")

    is_across = _goes_across_rows(function, inputs, options)

    def convert(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(convert, value))
        if isinstance(value, Rows) and is_across:
            value._is_across(0)
        return value.numpy() if isinstance(value, Rows) else value

    return function(*convert(tuple(inputs)), **{name: convert(value) for name, value in options.items()})
