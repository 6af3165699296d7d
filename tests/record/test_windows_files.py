"""Windows' rules for files: some names are taken, and a file in use can be neither replaced nor deleted."""

import sys
from pathlib import Path

import pytest

from labkit.data.images import visible
from labkit.record import busy_files
from labkit.record.atomic_files import write_atomically
from labkit.record.folders import new_run_folder


@pytest.mark.parametrize(
    ("name", "folder"),
    [("nul", "run-nul"), ("COM1.a", "run-COM1.a"), ("console", "console"), ('a:b*"c".', "a-b-c")],
)
def test_a_runs_folder_has_a_name_that_windows_allows(name, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("LABKIT_RUNS", str(tmp_path))
    assert new_run_folder(name) == tmp_path / folder
    assert [path.name for path in tmp_path.iterdir()] == [folder]


def test_a_file_is_replaced_once_its_reader_lets_go(tmp_path, monkeypatch):
    (file := tmp_path / "run.json").write_bytes(b"old")
    with file.open("rb") as reader:

        def replace_unless_read(draft, target, replace=Path.replace):
            if not reader.closed:
                raise PermissionError
            return replace(draft, target)

        if sys.platform != "win32":  # there the rule is real
            monkeypatch.setattr(Path, "replace", replace_unless_read)
            monkeypatch.setattr(busy_files, "_RETRIES", 3)
        monkeypatch.setattr(busy_files, "sleep", lambda seconds: None)
        with pytest.raises(PermissionError):
            write_atomically(file, b"never")
        assert file.read_bytes() == b"old"
        monkeypatch.setattr(busy_files, "sleep", lambda seconds: reader.close())
        write_atomically(file, b"new")
    assert file.read_bytes() == b"new"
    assert list(tmp_path.iterdir()) == [file]


def test_files_come_in_the_same_order_on_every_system(tmp_path):
    for name in ("ant", "Zebra", ".DS_Store", "__MACOSX"):
        (tmp_path / name).mkdir()
    assert [path.name for path in visible(tmp_path)] == ["Zebra", "ant"]
