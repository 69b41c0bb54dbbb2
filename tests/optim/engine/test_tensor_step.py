"""How much memory the tensor path moves, beside torch's foreach path."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torchhw import optim

SIZE = 64


class Traffic(TorchDispatchMode):
    """Counts each parameter-sized tensor that an operation reads or writes."""

    passes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if "empty" not in function.__name__ and not function.is_view:
            written = args[0] if function._schema.is_mutable else result
            read = args[1:] if "copy_" in function.__name__ else args
            for tensors in (read, written):
                self.passes += len({id(x) for x in tree_leaves(tensors) if getattr(x, "shape", 0) == (SIZE,)})
        return result


def passes(make):
    x = torch.ones(SIZE)
    x.grad = torch.ones(SIZE)
    optimizer = make([x])
    with Traffic() as traffic:
        for _ in range(8):  # until RAdam is past its first steps
            traffic.passes = 0
            optimizer.step()
    return traffic.passes


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        ("GD", "SGD", {}),
        ("Momentum", "SGD", {"momentum": 0.9}),
        ("AdaGrad", "Adagrad", {}),
        ("RMSProp", "RMSprop", {}),
        ("Adam", "Adam", {}),
        ("Adam", "Adam", {"weight_decay": 0.1}),
        ("Adam", "Adam", {"amsgrad": True}),
        ("SGD", "SGD", {"momentum": 0.9, "nesterov": True}),
        *((name, name, {}) for name in ("AdamW", "RAdam", "Adamax", "Adadelta", "NAdam")),
    ],
)
def test_it_moves_no_more_than_torchs_foreach(ours, theirs, options):
    mine = passes(lambda params: getattr(optim, ours)(params, lr=0.1, backend="tensor", **options))
    spare = 1 if ours == "NAdam" else 0  # it blends before it divides, where torch divides twice
    assert (
        3
        <= mine - spare
        <= passes(lambda params: getattr(torch.optim, theirs)(params, foreach=True, **options))
    )
