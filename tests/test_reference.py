"""`help()` teaches: every public name explains its arguments, and has an example that runs."""

import doctest
import inspect
import pkgutil
import re
from functools import cached_property
from importlib import import_module
from pathlib import Path

import pytest

import torchhw

REFERENCE = Path(__file__).parents[1] / "docs/reference/python.rst"
PUBLIC_MODULES = re.findall(r"^   (torchhw\S*)$", REFERENCE.read_text(), re.MULTILINE)
ALL_MODULES = [
    module.name
    for module in pkgutil.walk_packages(torchhw.__path__, "torchhw.")
    if "__main__" not in module.name
]


def own_members(kind):
    """With those that it inherits from classes of ours."""
    ours = [base for base in reversed(kind.__mro__) if base.__module__.startswith("torchhw.")]
    return {name: raw for base in ours for name, raw in vars(base).items()}


def public_objects():
    """Each exported class and function, and the public methods and properties that we wrote for it."""
    for module in map(import_module, PUBLIC_MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isclass(value) or inspect.isfunction(value):
                yield f"{module.__name__}.{name}", value
            if inspect.isclass(value):
                for member, raw in own_members(value).items():
                    kinds = (classmethod, staticmethod, property, cached_property)
                    # A class explains its own rule and that rule's states.
                    is_rule = member == "rule" or (member == "initial_states" and name != "RuleOptimizer")
                    is_public = not (member.startswith("_") or is_rule)
                    if is_public and (inspect.isfunction(raw) or isinstance(raw, kinds)):
                        yield f"{module.__name__}.{name}.{member}", getattr(value, member)


PUBLIC = dict(public_objects())
EXPORTED = [name for name in PUBLIC if name.rpartition(".")[0] in PUBLIC_MODULES]


def arguments(value):
    is_error = inspect.isclass(value) and issubclass(value, Exception)
    if is_error or not callable(value):
        return []
    return [each for each in inspect.signature(value).parameters.values() if each.name != "self"]


@pytest.mark.parametrize("name", PUBLIC)
def test_each_argument_is_explained(name):
    text = PUBLIC[name].__doc__ or ""
    assert text.strip()
    explained = re.findall(r"^\s+([\w*, ]+):", text, re.MULTILINE)
    listed = set(re.findall(r"\w+", " ".join(explained)))
    assert [each.name for each in arguments(PUBLIC[name]) if each.name not in listed] == []


@pytest.mark.parametrize("name", EXPORTED)
def test_each_class_and_function_has_an_example(name):
    assert doctest.DocTestParser().get_examples(PUBLIC[name].__doc__ or "")


def test_signatures_show_their_options():
    """Only a rule's own hyperparameters, and scikit-learn's `set_params`, cannot be listed beforehand."""
    hidden = {name for name in PUBLIC for each in arguments(PUBLIC[name]) if each.kind is each.VAR_KEYWORD}
    assert {name for name in hidden if not name.endswith((".effective_lr", ".initial_states"))} == {
        "torchhw.landscape.sweep",
        "torchhw.landscape.trace",
        "torchhw.optim.RuleOptimizer",
        "torchhw.regression.Regressor.set_params",
    }


@pytest.mark.parametrize("module", ALL_MODULES)
def test_examples_run(module):
    """Each example starts from nothing, so it must import what it uses."""
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for test in doctest.DocTestFinder().find(import_module(module), globs={}):
        runner.run(test, out=report.append)
    assert not report, "".join(report)
