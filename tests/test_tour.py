"""The tour runs in a real kernel, and its results show as tables and pictures."""

import base64
from io import BytesIO
from pathlib import Path

import pytest
from PIL import Image

nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
TOUR = Path(__file__).parents[1] / "docs" / "tour.ipynb"
# The ids of the cells that end in each kind of result.
TABLES = ["trace", "sweep", "race", "devices", "compare", "lm-fit", "mbgd"]
PICTURES = ["trace-plot", "sweep-plot", "rule", "race-plot", "compare-plot", "theta", "lm-plot", "mbgd-plot"]


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def test_it_is_stored_without_outputs():
    assert not any(cell.outputs or cell.execution_count for cell in code_cells(nbformat.read(TOUR, 4)))


def test_it_runs_and_shows_its_results():
    notebook = nbclient.NotebookClient(nbformat.read(TOUR, 4), timeout=300).execute()
    shown = {}
    for cell in code_cells(notebook):
        assert [output.output_type for output in cell.outputs] == ["execute_result"], cell.id  # no warnings
        shown[cell.id] = cell.outputs[0].data
        assert len(shown[cell.id]["text/plain"].splitlines()) < 30
    for name in TABLES:
        assert "<table>" in shown[name]["text/html"], name
    for name in PICTURES:
        picture = Image.open(BytesIO(base64.b64decode(shown[name]["image/png"])))
        assert len(picture.getcolors(2**24)) > 100, name
    assert shown["trace"]["text/html"].count("diverges") == 2
    assert shown["page"]["text/html"].startswith("<iframe")
    assert list(Path("runs/tour").glob("events*"))
