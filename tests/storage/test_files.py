import os

import pytest

from torchhw.storage.files import require_writable


def test_an_unwritable_folder_is_tried_once(monkeypatch):
    """As on Windows, where `os.access` says yes to a folder that refuses, and `tempfile` then tries on."""
    tries = []

    def refuse(path, *_, **__):
        tries.append(path)
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("pathlib.Path.open", refuse)
    with pytest.raises(PermissionError, match="cannot write"):
        require_writable("model")
    assert len(tries) == 1 and not os.listdir()  # noqa: PTH208
