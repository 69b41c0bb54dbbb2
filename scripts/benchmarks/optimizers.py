"""`step()` beside the fastest of torch's loop, foreach and fused forms."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from timing import Row, print_table, versus

from torchhw.optim import GD, AdaGrad, Adam, Momentum, RMSProp, RuleOptimizer

MODELS = {
    "tiny": [(8, 4), (8,)],
    "300 small tensors": [(32, 32), (32,)] * 150,
    "3 million": [(1024, 784), (1024,), *[(1024, 1024), (1024,)] * 2, (10, 1024), (10,)],
    "40 million": [(30_000, 512), *[(2048, 512), (2048,), (512, 2048), (512,)] * 12],
}
Maker = Callable[..., torch.optim.Optimizer]
PEERS: dict[Maker, Maker] = {
    GD: torch.optim.SGD,
    Momentum: partial(torch.optim.SGD, momentum=0.9),
    AdaGrad: torch.optim.Adagrad,
    RMSProp: partial(torch.optim.RMSprop, alpha=0.9),
    Adam: torch.optim.Adam,
}


class AdamW(RuleOptimizer):
    """As in docs/own-rule.md."""

    @staticmethod
    def rule(
        x: Any,
        g: Any,
        m: Any,
        v: Any,
        *,
        k: Any,
        lr: Any,
        betas: Any = (0.9, 0.999),
        eps: Any = 1e-8,
        weight_decay: Any = 0.01,
    ) -> Any:
        b1, b2 = betas
        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * g**2
        step = lr / (1 - b1**k) * m / (torch.sqrt(v / (1 - b2**k)) + eps)
        return x * (1 - lr * weight_decay) - step, m, v


def stepper(make: Maker, shapes: list[tuple[int, ...]], device: str, **options: bool) -> Callable[[], object]:
    params = [torch.nn.Parameter(torch.randn(shape, device=device)) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    step = make(params, lr=1e-3, **options).step
    return step if device == "cpu" else lambda: (step(), torch.cuda.synchronize())


def rows(peers: Mapping[Maker, Maker], device: str) -> Iterator[Row]:
    for ours, theirs in peers.items():
        forms = {"loop": {"foreach": False}, "foreach": {"foreach": True}}
        if "fused" in inspect.signature(theirs).parameters and (device == "cpu" or ours is not AdaGrad):
            forms["fused"] = {"fused": True}
        for model, shapes in MODELS.items():
            steps = {f"torch {form}": stepper(theirs, shapes, device, **forms[form]) for form in forms}
            yield versus(f"{ours.__name__}, {model}", stepper(ours, shapes, device), steps, rounds=9)


def main() -> None:
    for device in ["cpu", *["cuda"] * torch.cuda.is_available()]:
        print_table(f"One optimizer step, float32, {device}", rows(PEERS, device), mean=True)
        print_table(f"A user's rule, {device}", rows({AdamW: torch.optim.AdamW}, device), mean=True)


if __name__ == "__main__":
    main()
