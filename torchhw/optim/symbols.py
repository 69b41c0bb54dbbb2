"""Stand-ins for tensors that record what a rule does to them."""

import operator
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple, NoReturn

import torch


class Operation(NamedTuple):
    source: str  # in a numba kernel
    eager: Callable[..., Any]  # on tensors


def _either(on_tensors: Callable[..., Any]) -> Callable[..., Any]:
    """Let a torch function take plain numbers too."""
    return lambda *operands: on_tensors(
        *(torch.tensor(x, dtype=torch.float64) if isinstance(x, float) else x for x in operands)
    )


OPERATIONS = {
    "add": Operation("{} + {}", operator.add),
    "sub": Operation("{} - {}", operator.sub),
    "mul": Operation("{} * {}", operator.mul),
    "div": Operation("{} / {}", _either(torch.div)),
    "pow": Operation("{} ** {}", operator.pow),
    "neg": Operation("-{}", operator.neg),
    "abs": Operation("abs({})", abs),
    "where": Operation("{1} if {0} else {2}", _either(lambda test, a, b: torch.where(test != 0, a, b))),
    **{
        name: Operation(f"np.{name}({{}})", _either(getattr(torch, name)))
        for name in ("sqrt", "exp", "log", "tanh", "sign")
    },
    **{
        name: Operation(f"np.{name}({{}}, {{}})", _either(getattr(torch, name)))
        for name in ("maximum", "minimum")
    },
    **{
        name: Operation(f"{{}} {sign} {{}}", _either(getattr(torch, name)))
        for name, sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items()
    },
}
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


class RuleError(TypeError):
    """A rule that cannot be compiled. The message says why."""


class Symbol:
    """A value in a rule: an input, a constant, or an operation on other symbols.

    It is `elementwise` if it differs from element to element; the rest is worked out once a step.
    """

    def __init__(self, name: str, operands: tuple["Symbol", ...] = (), elementwise: bool = False) -> None:
        self.name = name
        self.operands = operands
        self.elementwise: bool = elementwise or any(operand.elementwise for operand in operands)

    def __bool__(self) -> NoReturn:
        raise RuleError("it branches on a value (if, and, or, max, min); use torch.where or torch.maximum")

    def __float__(self) -> NoReturn:
        raise RuleError("it turns a value into a Python number; use torch.sqrt, not math.sqrt, and so on")

    def __getattr__(self, name: str) -> Callable[..., "Symbol"]:
        if name.startswith("_"):
            raise AttributeError(name)
        function = _function(name)
        return lambda *args, **kwargs: function(self, *args, **kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> "Symbol":
        return _function(function.__name__)(*args, **(kwargs or {}))

    def __array_ufunc__(self, function: Any, method: str, *args: Any) -> "Symbol":
        return _function(function.__name__)(*args)


class Constant(Symbol):
    def __init__(self, value: float) -> None:
        super().__init__(f"np.float64({value!r})")
        self.value = value


def as_symbol(value: object) -> Symbol:
    if isinstance(value, Symbol):
        return value
    if isinstance(value, Real):
        return Constant(float(value))
    raise RuleError(f"it uses a {type(value).__name__} that is not an argument; pass it as state")


def apply(name: str, *values: object) -> Symbol:
    operands = tuple(map(as_symbol, values))
    first, last = operands[0], operands[-1]
    if name == "pow" and isinstance(last, Constant) and last.value in (0.5, 2):
        return apply("sqrt", first) if last.value == 0.5 else apply("mul", first, first)
    if name == "div" and first.elementwise and not last.elementwise:
        return apply("mul", first, apply("div", 1, last))  # one division a step, not one an element
    if name in ("add", "mul", "maximum", "minimum") and not first.elementwise:
        operands = (last, first)  # torch's list operations take the tensors first
    return Symbol(name, operands)


def _clamp(x: Symbol, min: object = None, max: object = None) -> Symbol:
    x = x if min is None else apply("maximum", x, min)
    return x if max is None else apply("minimum", x, max)


_COMPOSITES: dict[str, Callable[..., Symbol]] = {
    "clamp": _clamp,
    "square": lambda x: apply("mul", x, x),
    "rsqrt": lambda x: apply("div", 1, apply("sqrt", x)),
}
_NUMPY_NAMES = {"subtract": "sub", "multiply": "mul", "divide": "div", "power": "pow", "absolute": "abs"}


def _function(name: str) -> Callable[..., Symbol]:
    name = _NUMPY_NAMES.get(name, name)
    if name in _COMPOSITES:
        return _COMPOSITES[name]
    if name not in OPERATIONS:
        known = ", ".join(sorted([*OPERATIONS, *_COMPOSITES]))
        raise RuleError(f"it uses {name!r}, which is not one of the elementwise operations: {known}")
    return lambda *operands: apply(name, *operands)


def _define_operators() -> None:
    for name in ("add", "sub", "mul", "div", "pow", "neg", "abs", *COMPARISONS):
        special = "truediv" if name == "div" else name
        setattr(Symbol, f"__{special}__", lambda *operands, name=name: apply(name, *operands))
        if name in ("add", "sub", "mul", "div", "pow"):
            setattr(Symbol, f"__r{special}__", lambda right, left, name=name: apply(name, left, right))


_define_operators()
