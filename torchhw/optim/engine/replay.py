"""Running recorded nodes one by one, on numbers or on tensors, and changing nothing."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from torchhw.optim.engine.nodes import Node
from torchhw.optim.engine.operations import evaluate


def replay(
    ordered: Iterable[Node], inputs: Mapping[Node, Any], settings: Mapping[str, Any]
) -> dict[Node, Any]:
    """The value of each node, given those of x, g and the states. Tensors broadcast, settings too."""
    values = dict(inputs)
    with np.errstate(all="ignore"):
        for node in ordered:
            if node.operands:
                values[node] = evaluate(node.op, [values[operand] for operand in node.operands])
            elif node.op == "constant":
                values[node] = node.value
            elif node not in values:
                value = settings[node.name] if node.index is None else settings[node.name][node.index]
                values[node] = value if isinstance(value, Tensor) else float(value)
    return values
