import zipfile

import pytest

from confssl import InputError
from confssl.data.io.filesystem import list_trace_files, resolve_url
from confssl.data.io.text import split_text


def list_names(path):
    return [url.rpartition("/")[2] for url in list_trace_files(resolve_url(path))]


@pytest.fixture
def log_directory(tmp_path):
    directory = tmp_path / "logs [2026]"
    (directory / ".git").mkdir(parents=True)
    ignored = [".day3.swf", "day2.swf~", "day11.swf.part", "README.md", "model.confssl", "cells.csv", ".git/day1.swf"]
    for name in ["day10.swf", "day9.swf", "day[1].swf", *ignored]:
        (directory / name).write_text(f"{name}\n")
    (directory / ".confssl.sha256").write_text("\n0123  cells.csv")
    (directory / "advice.csv").write_text("job_id,user,predicted,advised,reason\n")
    return directory


@pytest.mark.parametrize("pattern", ["", "*", "*.swf", "day*", "**/*.swf"])
def test_directory_or_pattern_lists_only_data_in_natural_order(log_directory, pattern):
    assert list_names(log_directory / pattern) == ["day9.swf", "day10.swf", "day[1].swf"]


def test_explicit_names_and_list_order_are_preserved(log_directory):
    assert list_names(log_directory / "day[1].swf") == ["day[1].swf"]
    assert list_names(log_directory / "day[0-9].swf") == ["day9.swf"]
    assert list_names(log_directory / "*.part") == ["day11.swf.part"]
    paths = [log_directory / name for name in ("day10.swf", "day2.swf~", "day1?.swf")]
    assert list_names(paths) == ["day10.swf", "day2.swf~"]


@pytest.mark.parametrize("member", ["logs", "logs/*.swf"])
def test_files_in_zip_archive_are_read(tmp_path, member):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for name in "ab":
            archive.writestr(f"logs/{name}.swf", name)
    urls = list_trace_files(f"zip://{member}::{tmp_path}/all.zip")
    assert [block.read() for url in urls for block in split_text(url, 100)] == [b"a", b"b"]


@pytest.mark.parametrize(
    ("name", "message"), [("*.txt", "no file matches"), ("day7.swf", "no such file"), ("R*", "holds no file")]
)
def test_entry_without_files_is_rejected(log_directory, name, message):
    with pytest.raises(InputError, match=message):
        list_names([log_directory / "day9.swf", log_directory / name])
