"""The recipes of docs/how-to/fine-tune.md, each beside the same run with torch's optimizers."""

import copy
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close

from torchhw import InputError
from torchhw.optim import AdamW

pytestmark = pytest.mark.filterwarnings("ignore")
PAGE = (Path(__file__).parents[2] / "docs/how-to/fine-tune.md").read_text()
RECIPES = dict(re.findall(r"^#+ (.*)\n(?s:.*?)```python\n((?s:.*?))```", PAGE, re.MULTILINE))


class Page:
    """The page's model, data and arguments, and `stock`: a copy of the model for torch to train."""

    def __init__(self, **arguments):
        pytest.importorskip("transformers")
        exec(RECIPES["Fine-tune with Trainer or Lightning"], vars(self))
        self.args = replace(self.args, use_cpu=True, disable_tqdm=True, **arguments)
        self.start, self.stock = copy.deepcopy(self.model), copy.deepcopy(self.model)

    def run(self, recipe):
        exec(RECIPES[recipe], vars(self))

    def run_stock(self, **options):
        self.Trainer(self.stock, self.args, train_dataset=self.data, **options).train()

    def difference(self):
        """How far the two runs end apart, as a share of how far they have moved."""
        models = (self.model, self.stock, self.start)
        mine, theirs, start = (torch.nn.utils.parameters_to_vector(each.parameters()) for each in models)
        return (mine - theirs).norm() / (theirs - start).norm()


def test_8_bits():
    page = Page(learning_rate=0.003, adam_beta1=0.8)
    page.run("Our AdamW, in 8 bits"), page.run_stock()
    assert 0 < page.difference() < 0.1


def test_resuming_from_torch():
    page = Page()
    page.run_stock(), page.run("Resume")
    assert page.difference() < 1e-3


@pytest.mark.parametrize("passes", [1, 4])
def test_stepping_in_backward(passes):
    page = Page(max_grad_norm=0, gradient_accumulation_steps=passes, learning_rate=0.003)
    page.run("Step in the backward pass"), page.run_stock()
    assert page.difference() < 1e-3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [({}, "Clipping"), ({"max_grad_norm": 0, "gradient_accumulation_steps": 4}, "4 steps")],
)
def test_trainers_clipping_or_a_block_around_every_pass_is_an_error(arguments, cause):
    page = Page(**arguments)

    class EveryPass(page.Trainer):
        def training_step(self, *arguments):
            with self.optimizer.optimizer.step_in_backward():
                return super().training_step(*arguments)

        def _get_grad_norm(self, model, grad_norm=None):
            return grad_norm

    with pytest.raises(InputError, match=cause):
        EveryPass(
            page.model, page.args, train_dataset=page.data, optimizer_cls_and_kwargs=(AdamW, {})
        ).train()


def test_muon():
    page = Page(lr_scheduler_type="constant", save_strategy="no")
    page.run("Muon")
    named = dict(page.stock.named_parameters())
    hidden = [named.pop(name) for name, x in list(named.items()) if ".h." in name and x.dim() == 2]
    muon = torch.optim.Muon(hidden, 1e-3, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW([{"params": [x], "weight_decay": 0.1 * (x.dim() > 1)} for x in named.values()])
    adamw.register_step_post_hook(lambda *_: muon.step())
    page.run_stock(optimizers=(adamw, None))
    assert page.difference() < 0.1


def test_the_average():
    page = Page()
    page.run("Evaluate and save the average")
    swa = torch.optim.swa_utils
    average = swa.AveragedModel(page.stock, multi_avg_fn=swa.get_ema_multi_avg_fn(0.9))
    with register_optimizer_step_post_hook(lambda *_: average.update_parameters(page.stock)):
        page.run_stock()
    expected = average.module.state_dict()
    for name, saved in load_file("averaged/model.safetensors").items():
        assert_close(saved, expected[name], rtol=0, atol=1e-4)
    assert page.loss == pytest.approx(
        page.Trainer(average.module, page.args).evaluate(page.data)["eval_loss"], rel=1e-5
    )
    assert page.difference() < 1e-3


def test_lightnings_recipe():
    lightning, page = pytest.importorskip("lightning"), Page()
    page.run("Lightning")
    page.model = copy.deepcopy(page.start)

    class Stock(page.FineTuning):
        backward = lightning.LightningModule.backward

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=1e-3, weight_decay=0.1)

    def fit(module, **options):
        torch.manual_seed(0)
        lightning.Trainer(max_epochs=2, accelerator="cpu", logger=False, **options).fit(module, page.batches)

    fit(page.FineTuning(page.model)), fit(Stock(page.stock))
    assert page.difference() < 1e-3
    for options, cause in (
        ({"gradient_clip_val": 1.0}, "Clipping"),
        ({"accumulate_grad_batches": 4}, "4 steps"),
    ):
        with pytest.raises(InputError, match=cause):
            fit(page.FineTuning(page.model), **options)


def test_hugging_face_trainer():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(20, (16, 8))]

    def run(folder, checkpoint=None, **optimizer):
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(config).double()
        arguments = transformers.TrainingArguments(
            folder, max_steps=8, save_steps=4, per_device_train_batch_size=2, learning_rate=0.01,
            weight_decay=0.1, warmup_steps=2, use_cpu=True, report_to=[], disable_tqdm=True,
        )  # fmt: skip
        trainer = transformers.Trainer(model, arguments, train_dataset=data, **optimizer)
        trainer.train(resume_from_checkpoint=checkpoint)
        if optimizer:
            with trainer.optimizer.optimizer.averaged():
                trainer.save_model("averaged")
        return type(trainer.optimizer.optimizer), model.state_dict()

    stock, expected = run("stock")
    used, resumed = run("ours", "stock/checkpoint-4", optimizer_cls_and_kwargs=(AdamW, {"ema": 0.5}))
    assert (stock, used) == (torch.optim.AdamW, AdamW)
    assert_close(resumed, expected)
    name, states = "transformer.wte.weight", torch.load("ours/checkpoint-8/optimizer.pt")["state"]
    assert_close(load_file("averaged/model.safetensors")[name], states[0]["ema_average"])


def test_lightning():
    lightning = pytest.importorskip("lightning")
    from lightning.pytorch.plugins.environments import LightningEnvironment

    batches = torch.utils.data.DataLoader(torch.randn(16, 4).double(), batch_size=4)

    class Model(lightning.LightningModule):
        def __init__(self, kind):
            super().__init__()
            self.kind, self.layer = kind, torch.nn.Linear(4, 4).double()

        def training_step(self, batch):
            return (self.layer(batch) - batch).square().mean()

        def configure_optimizers(self):
            optimizer = self.kind(self.parameters(), lr=0.05, weight_decay=0.1)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    def run(kind, epochs, checkpoint=None):
        torch.manual_seed(0)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        environment = LightningEnvironment()  # no search for a cluster
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, plugins=environment, **quiet)
        trainer.fit(model := Model(kind), batches, ckpt_path=checkpoint)
        trainer.save_checkpoint("last.ckpt")
        return model.state_dict()

    expected = run(torch.optim.AdamW, 4)
    run(torch.optim.AdamW, 2)
    assert_close(run(AdamW, 4, "last.ckpt"), expected)
