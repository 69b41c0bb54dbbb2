"""Typed formulas. They are parsed into a list of torch operations, and never executed as code."""

import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from torchhw.errors import InputError

MAX_LENGTH = 10_000
MAX_NESTING = 100

_TRIGONOMETRY = ("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh")
_OTHERS = ("exp", "log", "log2", "log10", "log1p", "sqrt", "abs", "sign", "sigmoid", "relu", "erf")
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in (*_TRIGONOMETRY, *_OTHERS)},
    **{f"arc{name}": getattr(torch, f"a{name}") for name in ("sin", "cos", "tan")},
    "ln": torch.log,
}
PAIR_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "min": torch.minimum,
    "max": torch.maximum,
    "pow": torch.pow,
    "atan2": torch.atan2,
}
CONSTANTS = {"pi": math.pi, "π": math.pi, "e": math.e}

_TOKEN = re.compile(
    r"\s*(?:(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)|(?P<power>⁻?[⁰¹²³⁴-⁹]+)"
    r"|(?P<name>[^\W\d_⁰¹²³⁴-⁹][^\W⁰¹²³⁴-⁹]*)|(?P<sign>\*\*|\S))"
)
_SAME_SIGNS = {"**": "^", "−": "-", "×": "*", "·": "*", "÷": "/"}
_SUPERSCRIPTS = str.maketrans("⁻⁰¹²³⁴⁵⁶⁷⁸⁹", "-0123456789")
_VARIABLE = re.compile(r"(\w|alpha|beta|gamma|theta|phi)_?(\d*)")
_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


class Call(NamedTuple):
    function: Callable[..., Tensor]
    arguments: int


@dataclass(frozen=True)
class Formula:
    variables: tuple[str, ...]
    postfix: tuple[Call | Tensor | str, ...]  # calls, constants and variables

    @classmethod
    def parse(cls, text: str) -> "Formula":
        """Variables are in alphabetical order, with x2 before x10."""
        if len(text) > MAX_LENGTH:
            raise InputError(f"the formula has {len(text):,} characters; the limit is {MAX_LENGTH:,}")
        postfix = _Parser(text).parse()
        names = {item for item in postfix if isinstance(item, str)}
        if not names:
            raise InputError(f"the formula {text!r} has no variable")
        return cls(
            tuple(sorted(names, key=lambda name: (name.rstrip("0123456789"), len(name), name))), postfix
        )

    def __call__(self, *coordinates: Tensor) -> Tensor:
        values = dict(zip(self.variables, coordinates))
        stack: list[Tensor] = []
        for item in self.postfix:
            if isinstance(item, Call):
                stack[-item.arguments :] = [item.function(*stack[-item.arguments :])]
            else:
                stack.append(values[item] if isinstance(item, str) else item)
        return stack[0]


class _Token(NamedTuple):
    kind: str
    text: str
    position: int


class _Parser:
    """Recursive descent. A product may be written without its sign, as in `50x^2` or `2(x + 1)`."""

    def __init__(self, text: str) -> None:
        self.text, self.depth = text, 0
        self.postfix: list[Call | Tensor | str] = []
        found = ((match.lastgroup or "", match) for match in _TOKEN.finditer(text.rstrip()))
        tokens = [
            _Token(kind, _SAME_SIGNS.get(match[kind], match[kind]), match.start(kind))
            for kind, match in found
        ]
        self.tokens = [_Token("end", "", len(text)), *reversed(tokens)]

    @property
    def next(self) -> _Token:
        return self.tokens[-1]

    def take(self, *signs: str) -> str | None:
        return self.tokens.pop().text if self.next.text in signs else None

    def fail(self, problem: str, token: _Token | None = None) -> NoReturn:
        position = (token or self.next).position
        start = max(0, position - 30)
        excerpt = re.sub(r"\s", " ", self.text[start : position + 30])
        raise InputError(
            f"{problem} at character {position + 1} of the formula\n"
            f"  {excerpt}\n  {' ' * (position - start)}^"
        )

    def expect(self, sign: str) -> None:
        if not self.take(sign):
            self.fail(f"syntax error: expected {sign!r}")

    def parse(self) -> tuple[Call | Tensor | str, ...]:
        self.sum()
        if self.next.kind != "end":
            self.fail(f"syntax error: unexpected {self.next.text!r}")
        return tuple(self.postfix)

    def emit(self, function: Callable[..., Any], arguments: int) -> None:
        operands: Sequence[Any] = self.postfix[-arguments:]
        if all(isinstance(operand, Tensor) for operand in operands):
            self.postfix[-arguments:] = [function(*operands)]
        elif function is torch.pow and isinstance(operands[-1], Tensor):
            exponent = float(operands[-1])  # torch has fast paths for a plain number
            self.postfix[-1] = Call(lambda base: base**exponent, 1)
        else:
            self.postfix.append(Call(function, arguments))

    def constant(self, value: float) -> None:
        self.postfix.append(torch.tensor(value, dtype=torch.float64))

    def sum(self) -> None:
        self.product()
        while sign := self.take("+", "-"):
            self.product()
            self.emit(_ARITHMETIC[sign], 2)

    def product(self) -> None:
        self.signed()
        while (sign := self.take("*", "/")) or self.next.kind == "name" or self.next.text == "(":
            self.signed()
            self.emit(_ARITHMETIC[sign or "*"], 2)

    def signed(self) -> None:
        self.depth += 1
        if self.depth > MAX_NESTING:
            self.fail(f"nesting deeper than the limit of {MAX_NESTING}")
        if sign := self.take("+", "-"):
            self.signed()
            if sign == "-":
                self.emit(operator.neg, 1)
        else:
            self.atom()
            if self.next.kind == "power":
                self.constant(float(self.tokens.pop().text.translate(_SUPERSCRIPTS)))
                self.emit(torch.pow, 2)
            elif self.take("^"):
                self.signed()
                self.emit(torch.pow, 2)
        self.depth -= 1

    def atom(self) -> None:
        if self.take("("):
            self.sum()
            self.expect(")")
        elif self.next.kind == "number":
            self.constant(float(self.tokens.pop().text))
        elif self.next.kind == "name":
            self.name(self.tokens.pop())
        else:
            self.fail("syntax error: expected a number, a variable or '('")

    def name(self, token: _Token) -> None:
        name = token.text.lower()
        if function := FUNCTIONS.get(name) or PAIR_FUNCTIONS.get(name):
            self.expect("(")
            self.sum()
            if name in PAIR_FUNCTIONS:
                self.expect(",")
                self.sum()
            self.expect(")")
            self.emit(function, 1 + (name in PAIR_FUNCTIONS))
        elif token.text in CONSTANTS:
            self.constant(CONSTANTS[token.text])
        elif _VARIABLE.fullmatch(token.text) and not (name in "fgh" and self.next.text == "("):
            self.postfix.append(token.text)
        elif self.next.text == "(":
            self.fail(
                f"unknown function {token.text!r} (known: {', '.join([*FUNCTIONS, *PAIR_FUNCTIONS])})", token
            )
        else:
            self.fail(
                f"unknown name {token.text!r} (a variable is one letter and any digits; a product is x*y)",
                token,
            )
