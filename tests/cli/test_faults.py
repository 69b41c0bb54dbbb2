"""Mistakes and accidents, in real processes."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")


@pytest.fixture(autouse=True)
def _files():
    Path("t.txt").write_text("a b\na c\n")
    Path("t.csv").write_text("x,y\n1,3\n2,5\n")
    Path("empty").touch()
    Path("model").write_text("an earlier model")


def nothing_was_lost():
    return Path("model").read_text() == "an earlier model" and not list(Path().glob(".*"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("lm compare absent", "absent: No such file"),
        ("lm fit empty --out model", "empty is empty"),
        ("lm fit t.txt --out t.txt/model", "t.txt/model: cannot write"),
        ("lm fit t.txt --out t.txt", "is an input"),
        ("lm fit t.txt --out model --logdir t.txt", "cannot write"),
        ("lm fit t.txt --out model --device cuda:99", "not available"),
        ("regress predict model t.csv", "not a torchhw model"),
        ("regress fit t.csv --target z", "'x', 'y'"),
        ("regress fit t.csv --target y --plot p.doc", ".png"),
        ("trace --start one", "--start takes numbers"),
    ],
)
def test_a_mistake_gets_one_line(python, arguments, cause):
    done = python("-m", "torchhw", *arguments.split(), "--json", check=False)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert cause in done.stderr and nothing_was_lost()


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ("lm fit - --out t.txt", "t.txt"),
        ("regress fit - --target y --out t.csv", "t.csv"),
        ("regress predict line - --out t.csv", "t.csv"),
    ],
)
def test_the_file_on_standard_input_is_never_written_over(python, cli, arguments, name):
    cli("regress", "fit", "t.csv", "--target", "y", "--out", "line")
    before = Path(name).read_bytes()
    with Path(name).open() as file:
        done = python("-m", "torchhw", *arguments.split(), stdin=file, check=False)
    assert done.returncode == 1 and "is an input" in done.stderr
    assert Path(name).read_bytes() == before


@posix
def test_ctrl_c():
    command = [sys.executable, "-m", "torchhw", "lm", "fit", "t.txt", "--out", "model", "--steps", "10000000"]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as job:
        while job.poll() is None and not any(path.stat().st_size for path in Path().glob("runs/*/*/events*")):
            time.sleep(0.05)
        job.send_signal(signal.SIGINT)
        assert "Traceback" not in job.communicate(timeout=60)[1]
    assert job.returncode == 130 and nothing_was_lost()


@posix
@pytest.mark.parametrize(
    "arguments",
    ["regress fit t.csv --target y --out model", "lm fit t.txt --out model", "trace --logdir runs"],
)
def test_a_full_disk(python, arguments):
    import resource

    done = python(
        "-m",
        "torchhw",
        *arguments.split(),
        check=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200)),
    )
    assert done.returncode == 1 and "too large" in done.stderr and done.stderr.count("\n") == 1
    assert nothing_was_lost()


@posix
def test_a_disk_that_fills_while_pieces_are_put_away(python):
    import resource

    Path("long.txt").write_text(
        " ".join(str(number * number % 1009 % (number + 1)) for number in range(90_000))
    )
    done = python(
        *["-m", "torchhw", "lm", "fit", "long.txt", "--out", "model", "--steps", 2, "--context", 9],
        check=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
    )
    assert done.returncode == 1 and "too large" in done.stderr and done.stderr.count("\n") == 1
    assert nothing_was_lost()


def command_that_runs(statement):
    """Arguments for Python: `torchhw trace`, with a statement in place of its work."""
    return (
        "-c",
        (
            "import torch, torchhw.cli, torchhw.landscape\n"
            f"def trace(*arguments, **options): {statement}\n"
            "torchhw.landscape.trace = trace\n"
            "torchhw.cli.run()"
        ),
        "trace",
    )


@pytest.mark.parametrize(
    "statement",
    [
        "torch.empty(2**60, dtype=torch.uint8)",
        "raise torch.OutOfMemoryError('CUDA ran short.\\nA second line')",
        "bytearray(2**60)",
    ],
)
def test_running_out_of_memory(python, statement):
    done = python(*command_that_runs(statement), check=False)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert done.stderr.startswith("error: out of memory; use less data")


def test_a_bug_keeps_its_traceback(python):
    done = python(*command_that_runs("torch.ones(2) @ torch.ones(3)"), check=False)
    assert done.returncode == 1 and "Traceback" in done.stderr and "out of memory" not in done.stderr


@posix
def test_a_closed_pipe(python):
    read, write = os.pipe()
    os.close(read)
    assert (
        python("-m", "torchhw", "regress", "fit", "t.csv", "--target", "y", stdout=write, check=False).stderr
        == ""
    )
    os.close(write)


@pytest.mark.parametrize("arguments", ["--help", "regress fit t.csv --target y"])
def test_light_commands_import_neither_torch_nor_numba(python, arguments):
    imported = python("-X", "importtime", "-m", "torchhw", *arguments.split()).stderr.split()
    assert "typer" in imported and not {"torch", "numba", "matplotlib"} & set(imported)


def test_a_second_lm_fit_imports_neither_torch_nor_numba(python):
    for _ in range(2):
        done = python(
            "-X", "importtime", "-m", "torchhw", "lm", "fit", "t.txt", "--out", "m", "--valid", "t.txt"
        )
    assert not {"torch", "numba"} & set(done.stderr.split())


@pytest.mark.parametrize("module", ["typer", "numpy", "numba", "torch.nn"])
def test_ctrl_c_during_an_import(python, module):
    Path("t").write_text("a b")
    script = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
class Interrupter:
    def find_spec(self, name, *_):
        if name == {module!r}:
            signal.raise_signal(signal.SIGINT)
sys.meta_path.insert(0, Interrupter())
from torchhw.__main__ import main
main()
"""
    done = python("-c", script, "lm", "fit", "t", "--out", "m", "--dense", "--steps", 10**6, check=False)
    assert (done.returncode, done.stderr) == (130, "")
    assert not Path("m").exists()


def test_sigterm_leaves_no_draft(python):
    Path("t").write_text("a b")
    Path("m").write_text("earlier")
    script = """
import signal
from torchhw.lm.sparse.joining import FinishedPieces
FinishedPieces._read = lambda *_: signal.raise_signal(signal.SIGTERM)
from torchhw.__main__ import main
main()
"""
    done = python("-c", script, "lm", "fit", "t", "--out", "m", check=False)
    assert (done.returncode, done.stderr) == (143, "")
    assert not list(Path().glob(".*"))
    assert Path("m").read_text() == "earlier"


@posix
def test_a_signal_that_was_put_off_ends_a_wait_for_input():
    script = """
import signal, sys
from torchhw import __main__, cli
class Interrupter:
    def find_spec(self, name, *_):
        signal.raise_signal(signal.SIGTERM)
def run():
    sys.meta_path.insert(0, Interrupter())
    import colorsys
    sys.stdin.read()
cli.run = run
__main__.main()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as job:
        assert job.wait(timeout=20) == 143


@posix
def test_a_full_temporary_folder_is_named(python):
    import resource

    Path("scratch").mkdir()
    done = python(
        *["-m", "torchhw", "regress", "fit", "-", "--target", "y"],
        input="x,y\n" + "1,2\n" * 50_000,
        env=os.environ | {"TMPDIR": str(Path("scratch").resolve())},
        check=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
    )
    assert done.returncode == 1 and "scratch: cannot write" in done.stderr and "TMPDIR" in done.stderr
