"""A whole fine-tune of distilgpt2 in Hugging Face's Trainer: peak memory and loss, beside torch.

python scripts/benchmarks/fine_tuning.py TRAIN VALID     downloads distilgpt2
"""

import statistics
import sys
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from small_transformer import batches, distilgpt2, next_token_loss
from timing import process

STEPS, SEEDS = 40, 3
LRS = {"AdamW": 1e-4, "Adafactor": 1e-3}
# The package, the weights' dtype, `state_bits`, and whether to step in the backward pass.
CHOICES = [
    ("torch", "bfloat16", "", ""),
    ("torchhw", "bfloat16", "", ""),
    ("torchhw", "bfloat16", "8", ""),
    ("torchhw", "bfloat16", "8", "in backward"),
    ("torch", "float32", "", ""),
    ("torchhw", "float32", "", ""),
]


def fine_tune(ids: str, seed: str, name: str, package: str, dtype: str, bits: str, in_backward: str) -> None:
    """Train, and save the model beside the ids. Evaluating it here would add to the peak."""
    from importlib import import_module

    from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

    class SteppingInBackward(Trainer):
        def training_step(self, *arguments: object) -> torch.Tensor:
            with self.optimizer.optimizer.step_in_backward():
                return super().training_step(*arguments)

        def _get_grad_norm(self, model: object, grad_norm: object = None) -> object:
            return grad_norm

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=getattr(torch, dtype))
    rows = torch.cat(batches(torch.load(ids), STEPS, int(seed), size=2))
    arguments = TrainingArguments(
        "output", max_steps=STEPS, per_device_train_batch_size=2, warmup_steps=STEPS // 10, seed=int(seed),
        max_grad_norm=0 if in_backward else 1, save_strategy="no", use_cpu=True, report_to=[],
    )  # fmt: skip
    options = {"lr": LRS[name]} | ({"fused": True} if name == "AdamW" else {})
    options |= {"state_bits": int(bits)} if bits else {}
    (SteppingInBackward if in_backward else Trainer)(
        model,
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        optimizer_cls_and_kwargs=(getattr(import_module(f"{package}.optim"), name), options),
    ).train()
    torch.save(model.state_dict(), Path(ids).with_name("weights"))


def spread(values: Iterable[float], digits: int) -> str:
    values = list(values)
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def main(*texts: str) -> None:
    model, (train, valid) = distilgpt2(*texts)
    print("| optimizer | weights | peak in MiB | validation loss |\n|---|---|--:|--:|")
    with TemporaryDirectory() as folder, torch.no_grad():
        torch.save(train, ids := Path(folder, "ids"))
        for name in LRS:
            for package, dtype, bits, in_backward in (
                CHOICES if name == "AdamW" else [*CHOICES[:3], CHOICES[4]]
            ):
                peaks, losses = [], []
                # Our first run only fills the kernel cache.
                for seed in [0] * (package == "torchhw") + list(range(SEEDS)):
                    command = [
                        sys.executable,
                        Path(__file__).resolve(),
                        ids,
                        seed,
                        name,
                        package,
                        dtype,
                        bits,
                        in_backward,
                    ]
                    peaks.append(process(command, runs=1).megabytes)
                    model.load_state_dict(torch.load(ids.with_name("weights")))
                    losses.append(
                        statistics.fmean(next_token_loss(model, x).item() for x in batches(valid, 8, 0, 4))
                    )
                label = ", ".join(filter(None, [f"{package} {name}", bits and f"{bits} bits", in_backward]))
                first = f"; first run {peaks[0]:,.0f}" * (package == "torchhw")
                peak, loss = spread(peaks[-SEEDS:], 0), spread(losses[-SEEDS:], 3)
                print(f"| {label} | {dtype} | {peak}{first} | {loss} |", flush=True)


if __name__ == "__main__":
    (main if len(sys.argv) == 3 else fine_tune)(*sys.argv[1:])
