"""Imports point one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import torchhw

ROOT = Path(torchhw.__file__).parent
LAYERS = {
    "storage": 0.3,
    "runtime": 0.6,
    "tables": 1,
    "optim": 1,
    "lm": 2,
    "regression": 2,
    "landscape": 2,
    "devices": 3,
    "report": 4,
    "cli": 5,
    "__main__": 6,
}


def imports():
    """Each module of the package, and those of the package that it imports."""
    trees = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
            path.read_bytes()
        )
        for path in ROOT.rglob("*.py")
    }
    for module, tree in trees.items():
        used = set()
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "torchhw":
                source = node.module.partition(".")[2]
                inner = (f"{source}.{alias.name}".lstrip(".") for alias in node.names)
                used |= {name if name in trees else source or "__init__" for name in inner}
        yield module, used


def test_no_package_imports_one_above_or_beside_it():
    for module, used in imports():
        own = module.split(".")[0]
        for other in {name.split(".")[0] for name in used} - {own}:
            assert other not in LAYERS or LAYERS[other] < LAYERS.get(own, 0.9 * (own == "__init__")), (
                f"{module} imports {other}"
            )


def test_there_is_no_cycle():
    graph = dict(imports())
    assert set(TopologicalSorter(graph).static_order()) == set(graph)


def test_only_the_command_line_prints():
    for path in set(ROOT.rglob("*.py")) - set(ROOT.glob("cli/*.py")):
        assert "print" not in {
            node.id for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.Name)
        }
