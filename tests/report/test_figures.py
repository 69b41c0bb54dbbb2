import pytest

from torchhw import InputError
from torchhw.report.figures import literal, new_figure, save_figure, style_of


def test_users_text_is_short_printable_and_not_mathematics():
    assert literal("$x$\x1b") == r"\$x\$"
    assert literal("a b c d e f", 6) == "a b c…"
    assert literal("") == ""


def test_an_optimizer_looks_the_same_in_any_company_and_like_no_other():
    names = ["mine", "gd", "yours", "adam"]
    assert style_of("adam", names) == style_of("adam", ["adam"])
    assert len({style_of(name, names)["color"] for name in names}) == len(names)


def test_an_unknown_ending_is_refused():
    with pytest.raises(InputError, match="must end in"):
        save_figure(new_figure(1, 1), "picture.doc")
