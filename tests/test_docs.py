"""Every example in the README and the docs runs, and prints what they say."""

import doctest
import os
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_examples(page):
    scope = types.ModuleType("example").__dict__
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        assert language in ("python", "pycon", "console", "sh", "text")
        if language == "python":
            exec(block, scope)
        elif language == "pycon":
            test, report = doctest.DocTestParser().get_doctest(block, scope, page.name, None, 0), []
            doctest.DocTestRunner(verbose=False, optionflags=FLAGS).run(
                test, out=report.append, clear_globs=False
            )
            assert not report, "".join(report)
            scope = test.globs
        elif language == "console":
            for command, expected in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE):
                output = subprocess.check_output(command, shell=True, text=True, env=environment)
                assert doctest.OutputChecker().check_output(expected, output, FLAGS), f"{command}\n{output}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_one_script_draws_every_picture(python):
    """A copy of it, which draws into this test's folder."""
    Path("scripts").mkdir()
    python(shutil.copy(ROOT / "scripts/draw_pictures.py", "scripts"))
    shown = {name for page in PAGES for name in re.findall(r"pictures/([\w-]+\.png)", page.read_text())}
    drawn, stored = ({path.name for path in (root / "docs/pictures").iterdir()} for root in (Path(), ROOT))
    assert drawn == stored == shown


def test_the_training_script(python):
    Path("t.txt").write_text("anna\nhannah\nhans\n" * 2000)
    last = re.search(
        r"epoch 10: loss (\S+), optimum (\S+)", python(ROOT / "scripts/train_lm.py", "t.txt").stdout
    )
    assert float(last[1]) == pytest.approx(float(last[2]), abs=0.05)


def test_the_script_on_a_model_of_ones_own(python):
    output = python(ROOT / "scripts/own_model.py").stdout
    assert int(re.search(r"Accuracy (\d+)%", output)[1]) > 80
    assert {path.name for path in Path("runs/own-model").iterdir()} == {
        "race",
        "race.png",
        "devices.png",
        "watch",
    }
