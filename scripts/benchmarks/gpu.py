"""The tables of docs/performance/gpu.md: python scripts/benchmarks/gpu.py [TEXT]

The text is for `lm fit`; without one, text is made up.
"""

import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import cycle
from pathlib import Path

import torch
from language_models import write_text
from optimizers import MODELS, PEERS, Maker, Shapes, Step, finished, parameters, rows
from timing import Row, print_table, race, versus
from training import FAMILY, iterations, whole_update
from watching import overheads

from torchhw import lm, optim

LAYER: Shapes = [(3840, 1280), (3840,), (1280, 1280), (1280,), (5120, 1280), (5120,), (1280, 5120), (1280,)]
LARGEST: Shapes = [(52_000, 1280), *[*LAYER, *[(1280,)] * 4] * 22]  # a transformer's 500 million
# How many times a step reads or writes as many bytes as the parameters have.
PASSES = {optim.GD: 3, optim.Momentum: 5, optim.AdaGrad: 5, optim.RMSProp: 5, optim.Adam: 7}
QUEUED = 10
ADAMW = {optim.AdamW: torch.optim.AdamW}


def bandwidths() -> Iterator[Row]:
    """Queued steps keep the GPU busy, as in training. A step alone leaves it idle while the host prepares."""
    params = parameters(LARGEST, "cuda")
    source = torch.randn(sum(param.numel() for param in params), device="cuda")
    copy = partial(torch.empty_like(source).copy_, source)
    for kind, passes in PASSES.items():
        step = kind(params, lr=1e-3).step
        runs = {"queued": partial(queue, step), "copy": partial(queue, copy), "alone": step}
        times = race({name: finished(run, "cuda") for name, run in runs.items()}, rounds=9)
        copy_rate = 2 * source.nbytes * QUEUED / times["copy"]
        queued, alone = (passes * source.nbytes / each for each in (times["queued"] / QUEUED, times["alone"]))
        note = (
            f"{queued / copy_rate:.0%} of a copy's {copy_rate / 1e12:.2f} TB/s; alone {alone / copy_rate:.0%}"
        )
        yield Row(f"{kind.__name__}, {passes} passes", times["queued"] / QUEUED, note=note)


def queue(run: Step) -> None:
    for _ in range(QUEUED):
        run()


def with_moving_gradients(make: Maker, shapes: Shapes, **options: bool) -> Step:
    """One gradient has another address in each step, so that the table has to be sent again."""
    params = parameters(shapes, "cuda")
    optimizer, gradients = make(params, **options), cycle([params[0].grad, params[0].grad.clone()])

    def step() -> None:
        params[0].grad = next(gradients)
        optimizer.step()

    return finished(step, "cuda")


def other_steps() -> Iterator[Row]:
    medium = {"40 million": MODELS["40 million"]}
    yield from rows(ADAMW | FAMILY, medium, "cuda")
    for row in rows(ADAMW, medium, "cuda", torch.bfloat16):
        yield row._replace(job=f"{row.job}, bfloat16", note="ours has float32 states and remainders")
    for name in ("tiny", "300 small tensors"):
        peer = {"torch fused": with_moving_gradients(torch.optim.Adam, MODELS[name], fused=True)}
        yield versus(
            f"Adam, {name}, gradients that move", with_moving_gradients(optim.Adam, MODELS[name]), peer, 9
        )
    yield whole_update("40 million", MODELS["40 million"], "cuda")
    yield whole_update("500 million", LARGEST, "cuda")


def language_model(path: Path) -> Iterator[Row]:
    corpus = lm.Corpus.read(path)
    torch.set_num_threads(2)
    fit = partial(lm.fit, corpus)
    yield versus(
        f"`lm.fit` on {len(corpus):,} tokens", partial(fit, device="cuda"), {"two CPU cores": fit}, rounds=3
    )


def main(text: str | None = None) -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    models = MODELS | {"500 million": LARGEST}
    print_table("One optimizer step, float32", rows(PEERS, models, "cuda"), mean=True)
    print_table("Bandwidth at 500 million parameters, ten steps queued", bandwidths())
    print_table("Other steps", other_steps())
    print_table("Whole iterations: forward, backward and step", iterations("cuda"))
    print_table("An iteration under `watch`, at its default interval", overheads("cuda"))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(text) if text else write_text(Path(folder) / "train", 2_000_000)
        print_table("The sparse language model", language_model(path))


if __name__ == "__main__":
    main(*sys.argv[1:])
