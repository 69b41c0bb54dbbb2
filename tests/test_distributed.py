"""Two gloo ranks on loopback, beside one process."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from torchhw.lm.sources import help_topics

SCRIPT = Path(__file__).with_name("two_ranks.py")


@pytest.fixture
def torchrun(python):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--rdzv-backend", "c10d"]
    launcher += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return lambda *arguments, **options: python(*launcher, *arguments, env=environment, **options)


def test_ddp_fsdp_zero_and_full_batch_training(torchrun):
    assert torchrun(SCRIPT).stdout.count("all equal") == 2


def test_lm_fit(torchrun, cli):
    corpus = help_topics("word")
    Path("t.txt").write_text(" ".join(corpus.vocabulary.tokens[i] for i in corpus.ids))
    two = json.loads(torchrun("-m", "torchhw", "lm", "fit", "t.txt", "--out", "two", "--json").stdout)
    assert len(list(Path("runs").iterdir())) == 1
    assert two["loss"] == pytest.approx(cli("lm", "fit", "t.txt", "--out", "one")["loss"], rel=1e-6)
    np.testing.assert_allclose(load_file("two")["weight"], load_file("one")["weight"], atol=1e-4)


def test_regress_fit(torchrun, cli):
    np.savetxt("t.csv", np.random.default_rng(0).normal(size=(101, 3)), delimiter=",")
    arguments = ("regress", "fit", "t.csv", "--target", 3, "--method", "bgd", "--degree", 2, "--holdout", 0.1)
    two = json.loads(torchrun("-m", "torchhw", *arguments, "--json").stdout)
    assert two["coefficients"] == pytest.approx(cli(*arguments)["coefficients"], rel=1e-9)


def long_table(last_line=""):
    """Each half misleads about a column, and has a level and a skipped line of its own."""
    random = np.random.default_rng(0)
    lines = ["x,group,early,late,y"]
    for row, (x, noise) in enumerate(random.normal(size=(30_000, 2))):
        early, late = (row % 7, "") if row < 12_000 else ("", row % 5)
        y = "NA" if row in (13_000, 29_000) else x * x + row // 11_000 + noise
        lines.append(f"{x},{'abc'[row // 11_000]},{early},{late},{y}")
    Path("t.csv").write_text("\n".join([*lines, last_line]))


def test_each_rank_fits_its_share_of_a_table(torchrun, cli):
    long_table()
    arguments = ("regress", "fit", "t.csv", "--target", "y", "--degree", 2, "--folds", 3, "--holdout", 0.1)
    two, one = json.loads(torchrun("-m", "torchhw", *arguments, "--json").stdout), cli(*arguments)
    assert list(two["ignored_columns"]) == ["early"] and two["skipped"] == 12_002
    for key in ("rows", "skipped_lines", "ignored_columns", "levels"):
        assert two[key] == one[key]
    for key in ("coefficients", "standard_errors", "holdout_loss"):
        assert two[key] == pytest.approx(one[key], rel=1e-7)
    assert two["degrees"][2] == pytest.approx(one["degrees"][2])


def test_a_refusal_on_one_rank_ends_the_job_with_its_message(torchrun):
    long_table('"1,a,1,1,1\n')
    done = torchrun("-m", "torchhw", "regress", "fit", "t.csv", "--target", "y", "--out", "m", check=False)
    assert done.returncode and "error: a quote on line 30002 is never closed" in done.stderr
    assert "RuntimeError" not in done.stderr and not Path("m").exists()


def test_a_dead_rank_fails_the_job_and_leaves_no_model(torchrun):
    Path("t.txt").write_text("a b\na c\n")
    done = torchrun(SCRIPT, "lm", "fit", "t.txt", "--out", "model", check=False)
    assert done.returncode and "exitcode" in done.stderr
    assert sorted(path.name for path in Path().iterdir()) == ["runs", "t.txt"]
