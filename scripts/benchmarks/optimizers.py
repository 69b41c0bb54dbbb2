"""`step()` beside the fastest of torch's loop, foreach and fused forms, and on a GPU torch-optimi's."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib.util import find_spec

import torch
from timing import Row, print_table, versus

from torchhw import optim

Shapes = list[tuple[int, ...]]
Maker = Callable[..., torch.optim.Optimizer]
Step = Callable[[], object]

MODELS: dict[str, Shapes] = {
    "tiny": [(8, 4), (8,)],
    "300 small tensors": [(32, 32), (32,)] * 150,
    "3 million": [(1024, 784), (1024,), *[(1024, 1024), (1024,)] * 2, (10, 1024), (10,)],
    "40 million": [(30_000, 512), *[(2048, 512), (2048,), (512, 2048), (512,)] * 12],
}
PEERS: dict[Maker, Maker] = {
    optim.GD: torch.optim.SGD,
    optim.Momentum: partial(torch.optim.SGD, momentum=0.9),
    optim.AdaGrad: torch.optim.Adagrad,
    optim.RMSProp: partial(torch.optim.RMSprop, alpha=0.9),
    optim.Adam: torch.optim.Adam,
}
TORCHS_FORMS = {"loop": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}


def parameters(shapes: Shapes, device: str = "cpu", dtype: torch.dtype = torch.float32) -> list[torch.Tensor]:
    params = [torch.nn.Parameter(torch.randn(shape, device=device, dtype=dtype)) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def finished(step: Step, device: str) -> Step:
    """On a GPU the clock stops when the step is done there, not when it is queued."""
    return step if device == "cpu" else lambda: (step(), torch.cuda.synchronize())


def torchs_forms(theirs: Maker, device: str) -> dict[str, Maker]:
    """Each form of a torch optimizer that runs on this device."""
    forms = {}
    for form, options in TORCHS_FORMS.items():
        if options.keys() <= inspect.signature(theirs).parameters.keys():
            try:
                theirs(parameters([(1,)], device), lr=1e-3, **options).step()
            except RuntimeError:
                continue  # torch has no fused kernel for it here
            forms[f"torch {form}"] = partial(theirs, **options)
    return forms


def optimis_forms(ours: Maker, device: str) -> dict[str, Maker]:
    if device == "cpu" or not find_spec("optimi"):
        return {}
    import optimi

    same_rule = {
        optim.GD: optimi.SGD,
        optim.Momentum: partial(optimi.SGD, momentum=0.9),
        optim.Adam: optimi.Adam,
        optim.AdamW: optimi.AdamW,
    }
    forms = ("triton", "foreach") if ours in same_rule else ()
    return {f"optimi {form}": partial(same_rule[ours], **{form: True}) for form in forms}


def rows(
    peers: Mapping[Maker, Maker],
    models: Mapping[str, Shapes] = MODELS,
    device: str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> Iterator[Row]:
    def step_of(make: Maker, shapes: Shapes) -> Step:
        return finished(make(parameters(shapes, device, dtype), lr=1e-3).step, device)

    for ours, theirs in peers.items():
        forms = torchs_forms(theirs, device) | optimis_forms(ours, device)
        for model, shapes in models.items():
            steps = {form: step_of(make, shapes) for form, make in forms.items()}
            yield versus(f"{ours.__name__}, {model}", step_of(ours, shapes), steps, rounds=9)


def main() -> None:
    print_table("One optimizer step, float32", rows(PEERS), mean=True)
    print_table("AdamW", rows({optim.AdamW: torch.optim.AdamW}), mean=True)


if __name__ == "__main__":
    main()
