"""The text of `optimizer.explain()`: how each group is stepped, why, and with how much memory."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from textwrap import indent
from typing import Any

import torch
from torch import Tensor

from torchhw.optim.compiler.graph import BLOCK_BYTES, BLOCK_SIZE, G, K, Level, Node, X
from torchhw.optim.compiler.operations import OPERATIONS
from torchhw.optim.compiler.recording import Recorder
from torchhw.optim.compiler.stand_ins import state_dtype
from torchhw.optim.engine.backends import COMPILED_LOOP, EAGER, TRITON_KERNEL, Route, choose_route
from torchhw.optim.engine.buckets import halves_of
from torchhw.optim.engine.tensors import Precision, is_plain, is_sharded, local_part

_SHORT_NAMES = {X: "x", G: "g", K: "k"}


def explanation(groups: list[dict[str, Any]], choices: list[str], recorder: Recorder, backend: str) -> str:
    """A paragraph for each group's parameters that are stepped alike, and then each kernel's source once.

    `choices` names each group's rule, for an optimizer that has several.
    """
    paragraphs, routes = [], []
    for index, (group, choice) in enumerate(zip(groups, choices)):
        names = dict(zip(group["params"], group.get("param_names", ())))
        alike: dict[Any, list[Tensor]] = defaultdict(list)
        for param in group["params"]:
            route = _route(param, group, recorder, backend)
            alike[param.device, param.dtype, route.backend, route.reason, route.program.states].append(param)
            routes.append(route)
        for params in alike.values():
            lines = list(_paragraph(index, params, _route(params[0], group, recorder, backend)))
            if choice:
                lines.append(f"follows {choice}" + (" for:" if names else ""))
                lines += [f"  {names[param]}" for param in params if param in names]
            paragraphs.append("\n  ".join(lines))
    return "\n\n".join([*paragraphs, *dict.fromkeys(filter(None, map(_source, dict.fromkeys(routes))))])


def _route(param: Tensor, group: Mapping[str, Any], recorder: Recorder, backend: str) -> Route:
    recording, precision = recorder.recording(group, param), Precision.of(param, param)
    program = recorder.step_program(group, param)
    if program.calls_rule:
        reason = recording.obstacle or 'backend="eager" was asked for'
        return Route("an eager call of the rule on each parameter", program, precision, reason)
    if program.matrix_functions and not is_sharded(param):
        around = choose_route(
            halves_of(program)[1], precision, param.device, is_plain(param), backend, group["lr"]
        )
        return Route(
            f"matrix products, with {around.backend} before and after", program, precision, around.reason
        )
    if not program.is_elementwise and (is_sharded(param) or param.is_complex() or not param.is_contiguous()):
        return Route(
            EAGER, program, precision, "reductions are compiled only for whole, real, contiguous tensors"
        )
    plain = is_plain(local_part(param.detach(), param))
    return choose_route(program, precision, param.device, plain, backend, group["lr"])


def _paragraph(index: int, params: list[Tensor], route: Route) -> Iterator[str]:
    first, states = params[0], [node for node in route.program.states if node.level == Level.ELEMENT]
    weights, dtype = sum(param.numel() for param in params), str(first.dtype).removeprefix("torch.")
    yield f"Group {index}: {weights:,} weights of {dtype} on {first.device}"
    yield f"runs as {route.backend}" + (f", because {route.reason}" if route.reason else "")
    sizes: dict[str, float] = {"weight": first.itemsize, "gradient": first.itemsize}
    narrow = {16: 2, 8: BLOCK_BYTES / BLOCK_SIZE}
    sizes |= {node.name: narrow.get(node.bits, state_dtype(first.dtype).itemsize) for node in states}
    parts = ", ".join(f"{name} {size:.3g}" for name, size in sizes.items())
    yield f"takes {sum(sizes.values()):.4g} bytes for each weight: {parts}"
    if others := [node.name for node in route.program.states if node not in states]:
        yield f"also keeps states of other shapes: {', '.join(others)}"
    if any(param.grad is not None and param.grad.layout != torch.strided for param in params):
        yield "has sparse gradients, which " + (
            "are made dense" if not route.program.is_elementwise else "stay sparse"
        )


def _source(route: Route) -> str:
    """The generated code, under a list of what its inputs stand for."""
    program = route.program
    if route.backend == COMPILED_LOOP:
        from torchhw.optim.engine.cpu_source import update_lines

        code = "\n".join(update_lines(program, route.precision))
    elif route.backend == TRITON_KERNEL:
        from torchhw.optim.engine.gpu_source import step_source

        code = step_source(program, route.precision).text
    else:
        return ""
    inputs = [node for node in (*program.tensors, *program.factors) if node in program.names]
    legend = "".join(f"# {program.names[node]} is {_formula(node)}\n" for node in inputs)
    return f"The code of {route.backend} for {route.precision.parameter}:\n" + indent(legend + code, "  ")


def _formula(node: Node, is_operand: bool = False) -> str:
    if node in _SHORT_NAMES:
        return _SHORT_NAMES[node]
    if node.op == "constant":
        return f"{node.value:g}"
    if not node.operands:
        return f"{node.name}[{node.index}]" if node.op == "setting" and node.index is not None else node.name
    text = OPERATIONS[node.op].numba.format(*(_formula(operand, True) for operand in node.operands))
    return f"({text})" if is_operand else text
