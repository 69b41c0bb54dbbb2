"""Symbols: stand-ins for tensors, which note each operation that a rule applies to them.

Whatever a symbol cannot stand in for raises `CannotRecord`. The rule is then called on real tensors instead.
"""

import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial, wraps
from numbers import Real
from typing import Any, NoReturn

import torch
from torch import Tensor

from torchhw.optim.compiler import graph
from torchhw.optim.compiler.graph import REDUCTIONS, Level, Node, constant, operation, reduction
from torchhw.optim.compiler.operations import COMPARISONS, OPERATIONS, RULES_MAY_USE


class CannotRecord(TypeError):
    """The message says what the rule does that symbols cannot follow."""


@dataclass
class ParameterForm:
    """What a rule may learn of the parameter while it is recorded. The recording then holds only for that."""

    ndim: int
    dtype: torch.dtype
    was_asked: bool = False


recorded_form: ContextVar[ParameterForm] = ContextVar("recorded_form")


def _ask_form() -> ParameterForm:
    form = recorded_form.get()
    form.was_asked = True
    return form


class Symbol:
    """A value in a rule. Arithmetic and torch's functions on it give further symbols."""

    def __init__(self, node: Node, is_truth: bool = False) -> None:
        # This becomes None after `+=` or the like, which would have changed a real tensor in place.
        self._node: Node | None = node
        self._is_truth = is_truth  # whether this is a comparison's result, a tensor of bools

    def __bool__(self) -> bool:
        raise CannotRecord("it branches on a value (if, and, or, max, min); use torch.where or torch.maximum")

    def __float__(self) -> NoReturn:
        raise CannotRecord("it turns a value into a Python number; use torch.sqrt, not math.sqrt, and so on")

    def __hash__(self) -> NoReturn:
        raise CannotRecord("it looks a value up in a set or a dictionary")

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise CannotRecord("it turns a value into an array of numpy's")

    def __and__(self, other: object) -> "Symbol":
        if not (self._is_truth and getattr(other, "_is_truth", False)):
            raise CannotRecord("it uses & on something other than two comparisons")
        return apply("mul", self, other)

    def dim(self) -> int:
        if node_of(self).level != Level.ELEMENT:
            raise CannotRecord("it asks for the dimensions of a reduced value")
        return _ask_form().ndim

    ndim = property(dim)

    @property
    def dtype(self) -> torch.dtype:
        if self._is_truth or node_of(self).level < Level.REDUCED:
            raise CannotRecord("it asks for the dtype of a comparison or a number")
        return _ask_form().dtype

    def to(self, dtype: object) -> "Symbol":
        if dtype != _ask_form().dtype:
            raise CannotRecord("it changes a value's dtype")
        return apply("mul", self, 1.0)

    def __getattr__(self, name: str) -> Callable[..., "Symbol"]:
        if name.startswith("_"):
            raise AttributeError(name)
        # `a.where(condition, b)` is `torch.where(condition, a, b)`, so its arguments come in another order.
        if name == "where":
            return lambda condition, other: apply("where", condition, self, other)
        function = _function(name)
        return lambda *args, **kwargs: function(self, *args, **kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> "Symbol":
        return _function(function.__name__)(*args, **(kwargs or {}))

    def __array_ufunc__(self, function: Any, method: str, *args: Any) -> "Symbol":
        return _function(function.__name__ if method == "__call__" else method)(*args)


class Option(Symbol):
    """A hyperparameter. A rule may ask whether it is zero, and is then recorded once for each answer."""

    def __init__(self, node: Node, is_nonzero: Callable[[], bool]) -> None:
        super().__init__(node)
        self._is_nonzero = is_nonzero

    def __bool__(self) -> bool:
        return self._is_nonzero()


def node_of(value: object) -> Node:
    """What a symbol or a number stands for."""
    if isinstance(value, Real):
        return constant(float(value))
    if not isinstance(value, Symbol):
        raise CannotRecord(f"it uses a {type(value).__name__} that is not an argument; pass it as state")
    if value._node is None:
        raise CannotRecord(
            "it changes a value in place (+=, *=, …) and then reads it by another name, which on tensors "
            "has changed too; write m = m + g"
        )
    return value._node


def apply(op: str, *values: object) -> Symbol:
    """The symbol for an operation on symbols and numbers."""
    node = operation(op, *map(node_of, values))
    operands = values[1:] if op == "where" else values
    all_truths = all(x._is_truth if isinstance(x, Symbol) else isinstance(x, bool) for x in operands)
    if all_truths and op == "add" and node.level >= Level.REDUCED:
        raise CannotRecord("it adds two comparisons, which on tensors means 'or'; multiply one by 1.0 first")
    stays_truth = all_truths and op in ("abs", "sign", "mul", "maximum", "minimum", "where")
    return Symbol(node, op in COMPARISONS or stays_truth)


def matrix_function(function: Callable[..., Tensor]) -> Callable[..., Any]:
    """Lets a recorded rule call a function of a whole tensor and some numbers.

    The function is given a stack of such tensors, along a new first dimension. Its result may lie in
    memory that its next call reuses.
    """

    @wraps(function)
    def recordable(matrix: Any, *numbers: Any) -> Any:
        if not isinstance(matrix, Symbol):
            return function(matrix[None], *numbers)[0].to(matrix.dtype, copy=True)
        _ask_form()
        return Symbol(graph.matrix(function, map(node_of, (matrix, *numbers))))

    return recordable


def _clamp(x: Symbol, min: object = None, max: object = None) -> Symbol:
    x = x if min is None else apply("maximum", x, min)
    return x if max is None else apply("minimum", x, max)


def _lerp(input: Symbol, end: object, weight: object) -> Symbol:
    return apply("add", input, apply("mul", apply("sub", end, input), weight))


def _reduce(op: str, input: Symbol, dim: object = None, keepdim: bool = False) -> Symbol:
    node, ndim = node_of(input), _ask_form().ndim
    if node.level < Level.REDUCED:
        raise CannotRecord(f"it takes the {op} of a number")
    if dim is None or (ndim == 1 and dim in (0, -1)):
        return Symbol(reduction(op, node, None))
    if not (isinstance(dim, int) and keepdim and ndim > 1 and dim in (-1, -2, ndim - 1, ndim - 2)):
        raise CannotRecord(
            f"it takes a {op} other than of all elements, or of rows or columns with keepdim=True"
        )
    return Symbol(reduction(op, node, dim if dim < 0 else dim - ndim))


def _norm(input: Symbol, p: object = 2, dim: object = None, keepdim: bool = False, **named: object) -> Symbol:
    p = named.pop("ord", p)
    if any(value is not None for value in named.values()) or isinstance(p, Symbol):
        raise CannotRecord("it takes a norm with further options")
    if p in (2, "fro", None):
        return apply("sqrt", _reduce("sum", apply("mul", input, input), dim, keepdim))
    if p not in (1, math.inf):
        raise CannotRecord("it takes a norm other than the 1-norm, the 2-norm or the maximum norm")
    return _reduce("sum" if p == 1 else "amax", apply("abs", input), dim, keepdim)


def _extreme(whole: str, pairwise: str, input: Symbol, other: object = None) -> Symbol:
    """torch's `max` and `min`. Along a dimension they return indices too, which cannot be recorded."""
    if isinstance(other, int):
        raise CannotRecord(f"it takes an extreme with its indices; use {whole}")
    return _reduce(whole, input) if other is None else apply(pairwise, input, other)


_COMPOSITES: dict[str, Callable[..., Symbol]] = {
    **{op: partial(_reduce, op) for op in REDUCTIONS},
    **dict.fromkeys(("norm", "linalg_norm", "linalg_vector_norm"), _norm),
    "max": partial(_extreme, "amax", "maximum"),
    "min": partial(_extreme, "amin", "minimum"),
    "clamp": _clamp,
    "lerp": _lerp,
    "square": lambda x: apply("mul", x, x),
    "rsqrt": lambda x: apply("div", 1, apply("sqrt", x)),
}
_SYNONYMS = {  # numpy's names, which torch mostly has too
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "true_divide": "div", "power": "pow"},
    **{"negative": "neg", "absolute": "abs", "clip": "clamp", "less": "lt", "less_equal": "le"},
    **{"greater": "gt", "greater_equal": "ge", "not_equal": "ne"},
}


def _function(name: str) -> Callable[..., Symbol]:
    name = _SYNONYMS.get(name, name)
    if name in _COMPOSITES:
        return _COMPOSITES[name]
    if name not in RULES_MAY_USE:
        raise CannotRecord(f"it uses {name!r}, which is neither elementwise nor a reduction")

    def function(*operands: object, **named: object) -> Symbol:
        if named:
            raise CannotRecord(
                f"it gives {name} the argument {', '.join(named)} by name; write out the arithmetic"
            )
        if len(operands) != OPERATIONS[name].arity:
            raise CannotRecord(f"it gives {name} {len(operands)} operands, not {OPERATIONS[name].arity}")
        return apply(name, *operands)

    return function


def _in_place(op: str, target: Symbol, other: object) -> Symbol:
    result = apply(op, target, other)
    if node_of(target).level >= Level.REDUCED:
        target._node = None
    return result


def _define_operators() -> None:
    arithmetic = {"add": "add", "sub": "sub", "mul": "mul", "div": "truediv", "pow": "pow"}
    for op in (*arithmetic, "neg", "abs", *COMPARISONS):
        setattr(Symbol, f"__{arithmetic.get(op, op)}__", lambda *operands, op=op: _function(op)(*operands))
    for op, special in arithmetic.items():
        setattr(Symbol, f"__r{special}__", lambda right, left, op=op: apply(op, left, right))
        setattr(Symbol, f"__i{special}__", lambda target, other, op=op: _in_place(op, target, other))


_define_operators()
