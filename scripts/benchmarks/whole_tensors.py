"""The steps of the rules that look at whole tensors, beside torch's and pytorch_optimizer's."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from itertools import cycle

import torch
from optimizers import Maker, Shapes, Step, parameters, torchs_forms
from timing import Row, print_table, versus

from torchhw import optim


def matrices(width: int, layers: int) -> Shapes:
    """Those of a transformer: attention's inputs and output, and the MLP's two."""
    return [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)] * layers


MODELS = {"width 128": matrices(128, 4), "width 256": matrices(256, 4), "width 768": matrices(768, 2)}


def on_changing_gradients(make: Maker, shapes: Shapes) -> Step:
    """A step that meets other gradients each time. Like real ones, each has a few strong directions."""

    def gradient(shape: tuple[int, ...]) -> torch.Tensor:
        fading = torch.arange(1, shape[0] + 1) ** -(0.5 + torch.rand(()))
        return (torch.randn(shape).movedim(0, -1) * fading).movedim(-1, 0).contiguous()

    params = parameters(shapes)
    optimizer, gradients = make(params), cycle([list(map(gradient, shapes)) for _ in range(7)])

    def step() -> None:
        for param, each in zip(params, next(gradients)):
            param.grad = each
        optimizer.step()

    return step


def rows() -> Iterator[Row]:
    jobs = {
        optim.Muon: {"torch": torch.optim.Muon},
        optim.Adafactor: torchs_forms(torch.optim.Adafactor, "cpu"),
    }
    if find_spec("pytorch_optimizer"):
        from pytorch_optimizer import Lamb

        # By default it also clips the whole gradient, which is more work than ours does.
        forms = {"loop": False, "foreach": True}
        jobs[optim.LAMB] = {
            f"pytorch_optimizer {name}": partial(Lamb, max_grad_norm=0.0, foreach=on)
            for name, on in forms.items()
        }
    for ours, peers in jobs.items():
        for model, shapes in MODELS.items():
            if ours is not optim.Muon:
                shapes = [*shapes, *(shape[:1] for shape in shapes)]  # the biases
            steps = {name: on_changing_gradients(make, shapes) for name, make in peers.items()}
            yield versus(f"{ours.__name__}, {model}", on_changing_gradients(ours, shapes), steps, rounds=15)


if __name__ == "__main__":
    print_table("Rules that look at whole tensors, on a transformer's weights", rows())
