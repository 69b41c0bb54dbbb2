"""The kernel cache, seen from new processes."""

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


def test_an_edit_anywhere_in_the_package_invalidates_it(monkeypatch):
    package = Path(torchhw.__file__).parent
    assert package == kernel_cache._PACKAGE
    monkeypatch.setattr(kernel_cache, "_PACKAGE", copy := shutil.copytree(package, Path("copy")))
    monkeypatch.setattr(kernel_cache, "_source_digest", kernel_cache._source_digest.__wrapped__)
    files = KernelFiles("name", ())
    for source in {path.parent: path for path in copy.rglob("*.py")}.values():  # one in each folder
        files.write("key", b"code")
        assert files.read("key") == b"code"
        source.write_bytes(source.read_bytes() + b"\n")
        assert files.read("key") is None, source


def test_files_that_nothing_uses_are_cleared_away(monkeypatch):
    for name in ("unused", "used"):
        KernelFiles(name, ()).write("key", b"code")
    for path in stamps():
        os.utime(path, (0, time.time() - 31 * 24 * 3600))
    KernelFiles("used", ()).read("key")
    KernelFiles("new", ()).write("key", b"code")
    assert [KernelFiles(name, ()).read("key") for name in ("unused", "used", "new")] == [
        None,
        b"code",
        b"code",
    ]
    monkeypatch.setattr(kernel_cache, "_MOST_FILES", 2)
    KernelFiles("newest", ()).write("key", b"code")
    assert len(stamps()) == 2
