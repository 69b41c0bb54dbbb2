import math
import warnings
from pathlib import Path

import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from torchhw.cli import app


@pytest.fixture(autouse=True)
def _files():
    Path("t.txt").write_text("a b\na c\n")
    Path("t.csv").write_text("x,y\n1,3\n2,5\nNaN,7\n4,9\n")


def test_demo(cli, curve):
    result = cli("demo")
    assert result["language_models"]["XOR"]["concat"]["approximation_error"] == pytest.approx(math.log(2))
    for models in result["language_models"].values():
        assert all(model["loss"] == pytest.approx(model["best_loss"], abs=1e-3) for model in models.values())
    assert [Image.open(path).format for path in result["pictures"]] == ["PNG"] * 4
    assert len(result["sparse_model"]["sample"].split()) > 5
    logs = Path(result["logdir"])
    assert curve(logs / "bowl/adam", "bowl/loss")[0] == 51
    assert len({file.parent for file in logs.rglob("events*")}) == 12
    for source, models in result["language_models"].items():
        for name, model in models.items():
            gaps = curve(logs / "lm" / name, f"{source}/loss above optimum")
            assert gaps[1000] == pytest.approx(model["loss"] - model["best_loss"])
    assert curve(logs / "lm/outer", "XOR/loss above optimum")[0] == pytest.approx(math.log(2))
    assert min(curve(logs / "regression/bgd", "regression/loss above optimum").values()) < 1e-6
    logged = EventAccumulator(str(logs / "pictures")).Reload()
    for path in map(Path, result["pictures"]):
        (image,) = logged.Images(f"pictures/{path.stem}")
        assert image.encoded_image_string == path.read_bytes()
        assert (image.width, image.height) == Image.open(path).size


def test_lm_compare_and_its_curves(cli, curve):
    result = cli("lm", "compare", "t.txt", "--steps", 1500)
    assert (result["events"], result["vocabulary"]) == (6, 4)
    for name, model in result["models"].items():
        assert [model["loss"], model["best_loss"]] == pytest.approx([math.log(2) / 3] * 2, abs=1e-4)
        losses, line = (curve(Path(result["logdir"], run)) for run in (name, f"{name} optimum"))
        assert [losses[0], losses[1500]] == pytest.approx([math.log(4), model["loss"]])
        assert list(line.values()) == pytest.approx([model["best_loss"]] * len(losses))
    assert cli("lm", "compare", "t.txt", "--steps", 1)["logdir"] != result["logdir"]


def test_lm_compare_marks_what_is_too_large(cli):
    Path("t.txt").write_text(" ".join(map(str, range(3000))))
    assert cli("lm", "compare", "t.txt", as_json=False).count("too large  ") == 3
    outer = cli("lm", "compare", "t.txt")["models"]["outer"]
    assert (outer["loss"], outer["best_loss"], outer["too_large"]) == (None, 0, True)


@pytest.mark.parametrize("options", [[], ["--dense"], ["--features", "concat", "--unit", "char"]])
def test_lm_fit_eval_sample(cli, curve, options):
    Path("new.txt").write_text("a z\n")
    fitted = cli("lm", "fit", "t.txt", "--out", "new folder/model", "--valid", "t.txt", *options)
    assert cli("lm", "eval", "new folder/model", "t.txt")["loss"] == pytest.approx(fitted["loss"], rel=1e-5)
    assert curve(Path(fitted["logdir"], "validation"))[250] == pytest.approx(fitted["loss"], rel=1e-5)
    scores = cli("lm", "eval", "new folder/model", "new.txt", "--per-line")
    assert scores["unknown"] == 1
    assert scores["lines"][0]["log_probability"] == pytest.approx(
        -scores["events"] * math.log(scores["perplexity"])
    )
    samples = cli("lm", "sample", "new folder/model", "--n", 3, "--prompt", "a", "--seed", 1)["samples"]
    assert [line[0] for line in samples] == ["a"] * 3


@pytest.mark.parametrize("method", ["auto", "bgd", "mbgd"])
def test_regress_fit_and_predict(cli, curve, method):
    result = cli(
        "regress", "fit", "t.csv", "--target", "Y", "--method", method, "--out", "m", "--logdir", "logs"
    )
    assert (result["rows"], result["skipped"], result["skipped_lines"], result["converged"]) == (
        3,
        1,
        [4],
        True,
    )
    assert result["coefficients"] == pytest.approx({"1": 1, "x": 2})
    assert min(curve(Path(result["logdir"], "exact" if method == "auto" else "bgd")).values()) < 1e-12
    assert cli("regress", "predict", "m", "t.csv")["predictions"] == pytest.approx([3, 5, None, 9])
    cli("regress", "predict", "m", "t.csv", "--out", "p.csv")
    assert Path("p.csv").read_text().splitlines()[::3] == ["line,prediction", "4,"]


def test_holding_out_and_comparing_degrees(cli):
    Path("t.csv").write_text("x,y\n" + "".join(f"{x},{x * x}\n" for x in range(20)))
    arguments = (
        "regress",
        "fit",
        "t.csv",
        "--target",
        "y",
        "--degree",
        2,
        "--holdout",
        0.25,
        "--compare-degrees",
    )
    result = cli(*arguments, "--plot", "fit.png")
    assert (result["rows"], result["holdout_rows"]) == (15, 5)
    assert [each["holdout_loss"] < 1e-12 for each in result["degrees"]] == [False, False, True]
    assert "+ 1 * x^2" in cli(*arguments, as_json=False)


@pytest.mark.parametrize("name", ["[red]$\\frac{$[/]", "=cmd|'x'", 'a"; DROP TABLE t', "<b>&"])
def test_users_text_stays_text(cli, name):
    Path("t.csv").write_text(f"{name}\ty\x1b[2J\n1\t3\n2\t5\n")
    text = cli("regress", "fit", "t.csv", "--target", 2, "--plot", "fit.svg", "--out", "m", as_json=False)
    assert f"y\\x1b[2J = 1 + 2 * ({name})\n" in text
    assert "<b>" not in Path("fit.svg").read_text()
    assert cli("regress", "predict", "m", "t.csv", as_json=False) == "line,prediction\n2,3\n3,5\n"


def test_trace(cli, curve):
    result = cli("trace", "--steps", 400, "--plot", "t.svg", "--animate", "t.gif", "--logdir", "logs")
    assert result["runs"]["gd"]["points"][:2] == [[1, 1], [-9, 0.8]]
    assert result["runs"]["gd"]["diverged"] and not result["runs"]["adam"]["diverged"]
    assert Image.open("t.gif").n_frames > 10 and "(diverged)" in Path("t.svg").read_text()
    assert curve(Path(result["logdir"], "adagrad"), "effective_lr/y")[1] == pytest.approx(0.05)
    assert "(-810, 3.4)" in cli("trace", "--optimizer", "Momentum", as_json=False)


@pytest.mark.parametrize(
    "arguments",
    [
        ["x^2"],
        ["x^2 + y^2 + z^4"],
        ["saddle"],
        ["sqrt(x) + y"],
        ["x^2", "--start", 0],
        ["--steps", 1],
        ["--optimizer", "gd", "--lr", 1e100],
    ],
)
def test_awkward_traces_still_draw(cli, arguments):
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        warnings.simplefilter("error", UserWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        cli("trace", *arguments, "--plot", "t.png")
    assert Image.open("t.png").width > 1000


def test_sweep(cli):
    assert cli("sweep", "--plot", "s.png")["best"]["gd"]["lr"] == pytest.approx(1 / 51, rel=0.05)
    assert cli("sweep", "saddle", "--optimizer", "gd", "--plot", "s.png")["best"] == {
        "gd": {"lr": None, "steps": None}
    }


def commands(group=app, path=()):
    yield path
    for command in group.registered_commands:
        yield (*path, command.name or command.callback.__name__)
    for inner in group.registered_groups:
        yield from commands(inner.typer_instance, (*path, inner.name))


@pytest.mark.parametrize("command", list(commands()), ids=" ".join)
def test_every_help_has_an_example_and_the_reference_has_every_option(cli, command):
    text = cli(*command, "--help", as_json=False)
    assert "Example: torchhw " + " ".join(command) in text
    reference = (Path(__file__).parents[2] / "docs/reference/commands.md").read_text()
    options = {word for line in text.splitlines() if line.startswith("  --") for word in line.split()[:1]}
    assert not [option for option in options if f"`{option}" not in reference]
