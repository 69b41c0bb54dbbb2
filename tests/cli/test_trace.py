import math

import pytest


def test_repeated_options_give_a_run_each(cli):
    runs = cli("trace", "--optimizer", "gd", "--lr", 0.01, "--lr", 0.019, "--decay", 0.5)["runs"]
    assert list(runs) == ["gd(lr=0.01)", "gd(lr=0.019)"]
    assert runs["gd(lr=0.01)"]["points"][1][0] == pytest.approx(1 - math.exp(-0.5))
    repeated = "--momentum 0 --momentum 0.5 --gamma 0.5 --gamma 0.6 --betas 0.5,0.9 --betas 0.6,0.9"
    assert len(cli("trace", *repeated.split())["runs"]) == 8


def test_adams_table_shows_the_corrected_moments(cli):
    """With a gradient that never changes, they are g and its square at every step."""
    lines = cli("trace", "3x", "--optimizer", "adam", "--steps", 3, as_json=False).splitlines()
    assert "m corrected  v corrected" in lines[-5]
    assert [line.split()[-3:-1] for line in lines[-3:]] == [["(3)", "(9)"]] * 3
    assert "corrected" not in cli("trace", "--optimizer", "rmsprop", as_json=False)
