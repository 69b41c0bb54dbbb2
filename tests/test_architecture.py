"""Imports point one way: those inside functions too. One for type checking alone may point anywhere."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import torchhw

ROOT = Path(torchhw.__file__).parent
# From the top down. Each may import only from the layers below its own.
LAYERS = [
    {"cli"},
    {"devices"},
    {"experiments", "testing"},
    {"lm", "regression", "landscape"},
    {"report"},
    {"optim", "tables"},
    {"storage", "runtime", "formula"},
    {"errors", "progress", "known_rules"},
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}
ALSO_ALLOWED = {
    ("runtime", "storage"),  # the kernel cache writes its files safely
    ("__main__", "cli"),
    ("cli", "__init__"),  # for the version
    # Whatever `import torchhw` loads, every program loads.
    ("__init__", "errors"),
    ("__init__", "runtime"),
}


def module_name(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


FILES = {module_name(path): path for path in ROOT.rglob("*.py")}


def part_of(module):
    """The file or folder directly under torchhw/ that holds the module."""
    return "__init__" if module == "torchhw" else module.split(".")[1]


def nodes_that_run(node):
    yield node
    if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from nodes_that_run(child)


def imported_by(module):
    """The modules of the package that this one imports, anywhere in its file."""
    path = FILES[module]
    found = set()
    # A package loads its lazy names from the imports under TYPE_CHECKING, so there they count.
    walk = ast.walk if path.name == "__init__.py" else nodes_that_run
    for node in walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), module_name(path.parent))
            members = {f"{source}.{alias.name}" for alias in node.names}
            found |= {member if member in FILES else source for member in members}
    return found & FILES.keys()


def may_import(own, other):
    is_below = own in DEPTH and other in DEPTH and DEPTH[other] > DEPTH[own]
    return own == other or is_below or (own, other) in ALSO_ALLOWED


def test_every_part_has_a_layer():
    assert set(map(part_of, FILES)) == {*DEPTH, "__init__", "__main__"}


def test_no_part_imports_one_above_or_beside_it():
    pairs = [(module, other) for module in FILES for other in imported_by(module)]
    assert ("torchhw.cli.landscape", "torchhw.report.sweep_plot") in pairs  # one from inside a function
    assert [
        (module, other) for module, other in pairs if not may_import(part_of(module), part_of(other))
    ] == []


def test_no_import_points_back_up_within_lm():
    # From the top down. The files directly in lm/ are above every folder, but for the three at the end.
    order = [
        "arpa",
        "scoring",
        "recall",
        "sparse",
        "dense",
        "text",
        "training_loop",
        "sorted_rows",
        "rows",
        "features",
    ]
    parts = {module: module.split(".")[2] for module in FILES if module.startswith("torchhw.lm.")}
    assert {path.parent.name for path in ROOT.glob("lm/*/__init__.py")} <= set(order) <= set(parts.values())
    depths = {module: order.index(part) if part in order else -1 for module, part in parts.items()}
    pairs = [(module, other) for module in depths for other in imported_by(module) & depths.keys()]
    assert [(module, other) for module, other in pairs if depths[other] < depths[module]] == []


def test_the_optimizers_import_the_engine_and_that_imports_the_compiler():
    def depth(module):
        return {"engine": 1, "compiler": 2}.get([*module.split("."), ""][2], 0)

    inside = {module for module in FILES if part_of(module) == "optim"}
    pairs = [(module, other) for module in FILES for other in imported_by(module) & inside]
    assert [pair for pair in pairs if pair[0] in inside and depth(pair[1]) < depth(pair[0])] == []
    from_outside = {other.removeprefix("torchhw.") for module, other in pairs if module not in inside}
    assert from_outside <= {"optim", "optim.recorded", "optim.rules", "optim.schedule", "optim.spec"}


def test_there_is_no_cycle():
    TopologicalSorter({module: imported_by(module) for module in FILES}).prepare()


def test_only_the_command_line_prints():
    for module, path in FILES.items():
        names = {node.id for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.Name)}
        assert part_of(module) == "cli" or "print" not in names, module


def test_private_interfaces_stay_in_one_module_for_each_library():
    private = re.compile(
        r"\b(torch|numba|triton|tl)(\.\w+)*\._(?!_)|from torch\b\S* import .*\b_|numba\.core"
    )
    users = {path.name for path in ROOT.rglob("*.py") if private.search(path.read_text(encoding="utf-8"))}
    assert users == {"torch_private.py", "numba_private.py", "triton_private.py"}
