"""The kernel cache, seen from new processes."""

import ast
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import torchhw
from torchhw.runtime import kernel_cache
from torchhw.runtime.kernel_cache import KernelFiles

OWN_RULE = """
import sys, torch
from torchhw.optim import RuleOptimizer
def factor():
    return int(sys.argv[1])
class Own(RuleOptimizer):
    def rule(x, g, *, lr=1.0):
        return x - factor() * lr * g
x = torch.zeros(1)
x.grad = torch.ones(1)
Own([x]).step()
print(-x.item())
"""


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", "cache")


def stamps():
    return {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*.kernel")}


def test_it_is_shared_safely_is_never_stale_and_survives_damage(python):
    def run(factor):
        return float(python("-c", OWN_RULE, factor).stdout)

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(run, [2, 2, 3])) == [2, 2, 3]
    before = stamps()
    assert run(3) == 3
    assert before and before == stamps()
    for path in before:
        content = path.read_bytes()
        path.write_bytes(content[:2000] + bytes(512) + content[2512:])
    assert run(2) == 2
    assert before != stamps()


def test_an_unwritable_cache_only_costs_time(python, monkeypatch):
    Path("cache").touch()
    assert python("-c", OWN_RULE, 2).stdout == "2.0\n"


@pytest.mark.parametrize(
    ("edited", "is_kept"),
    [
        ("lm/sparse/piece_kernel.py", False),
        ("optim/rules.py", False),  # through another module, which imports it as `rules`
        ("runtime/native_source.py", False),
        ("__init__.py", False),
        ("cli/regress.py", True),
        ("tables/header.py", True),
    ],
)
def test_an_edit_discards_only_the_kernels_that_could_depend_on_it(edited, is_kept, monkeypatch):
    package = shutil.copytree(Path(torchhw.__file__).parent, Path("copy/torchhw"))
    monkeypatch.setattr(kernel_cache, "_PACKAGE", package)
    for name in ("_source_digest", "_source"):
        monkeypatch.setattr(kernel_cache, name, getattr(kernel_cache, name).__wrapped__)
    files = KernelFiles("torchhw.lm.sparse.piece_kernel", "take_steps", ())
    files.write("key", b"code")
    (package / edited).write_bytes((package / edited).read_bytes() + b"\n")
    assert files.read("key") == (b"code" if is_kept else None)


def test_it_sees_every_import_of_the_package():
    for path in kernel_cache._PACKAGE.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        plain = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        assert not any(name.startswith("torchhw") for name in plain), path
        parents = {
            "." * node.level + (node.module or "") for node in nodes if isinstance(node, ast.ImportFrom)
        }
        seen = {parent for parent, _ in kernel_cache._IMPORT.findall(path.read_text())}
        assert {name for name in parents if name.startswith((".", "torchhw"))} <= seen, path


def test_files_that_nothing_uses_are_cleared_away(monkeypatch):
    for name in ("unused", "used"):
        KernelFiles("module", name, ()).write("key", b"code")
    for path in stamps():
        os.utime(path, (0, time.time() - 31 * 24 * 3600))
    KernelFiles("module", "used", ()).read("key")
    KernelFiles("module", "new", ()).write("key", b"code")
    assert [KernelFiles("module", name, ()).read("key") for name in ("unused", "used", "new")] == [
        None,
        b"code",
        b"code",
    ]
    monkeypatch.setattr(kernel_cache, "_MOST_FILES", 2)
    KernelFiles("module", "newest", ()).write("key", b"code")
    assert len(stamps()) == 2
