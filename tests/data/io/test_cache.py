import hashlib
import os

import pandas as pd
import pytest

from confssl import InputError
from confssl.data.io.cache import ParseCache, Snapshot, compute_sha256
from confssl.data.io.filesystem import resolve_url
from confssl.data.io.partitions import partitioned
from confssl.data.io.text import split_text

CONTENT = bytes(range(250))


def test_content_hash_is_sha256_of_file(tmp_path):
    def hash_content(content):
        (tmp_path / "jobs").write_bytes(content)
        return Snapshot.take(str(tmp_path / "jobs")).content_hash

    changed = [CONTENT[:index] + b"\xff" + CONTENT[index + 1 :] for index in (0, 100, 249, 250)]
    assert len({hash_content(content) for content in [*changed, CONTENT[::-1], CONTENT, CONTENT]}) == 6
    assert hash_content(CONTENT) == compute_sha256(str(tmp_path / "jobs")) == hashlib.sha256(CONTENT).hexdigest()


def test_content_hash_of_large_file_matches_stored_runs(tmp_path):
    with (tmp_path / "jobs").open("wb") as file:
        file.truncate(2**26 + 1)
    assert (
        Snapshot.take(str(tmp_path / "jobs")).content_hash
        == "55c911eb369dd40bdae2cc4690ef90d78c89b5a592ac93c2821145fb66ac77b5"
    )


def test_snapshot_of_list_detects_changed_content_but_ignores_timestamps(tmp_path):
    paths = [tmp_path / "a", tmp_path / "b"]
    for path in paths:
        path.write_text(path.name)
    snapshot = Snapshot.take(resolve_url(paths))
    assert snapshot.content_hash != Snapshot.take(resolve_url(paths[::-1])).content_hash
    os.utime(paths[1], (0, 0))
    assert snapshot.call_guarded(abs, -1) == 1
    paths[1].write_text("c")
    for outdated in (snapshot, snapshot.files[str(paths[1])]):
        with pytest.raises(InputError, match="changed after the run began"):
            outdated.call_guarded(pytest.fail)


@pytest.mark.parametrize("by_file", [False, True])
def test_blocks_of_different_files_have_separate_cache_entries(tmp_path, by_file):
    paths = [tmp_path / "a", tmp_path / "b"]
    for path in paths:
        path.write_text(f"{path.name}1\n{path.name}2\n")
    blocks = [block for path in paths for block in split_text(str(path), 3)]
    cache = ParseCache(tmp_path / "cache", Snapshot.take(resolve_url(paths)), "")
    for parse in (lambda block: pd.DataFrame({"line": [block.read().decode().strip()]}), pytest.fail):
        frame = partitioned(parse, blocks, pd.DataFrame({"line": [""]})[:0], "read", cache, by_file)
        assert frame.compute(scheduler="synchronous")["line"].tolist() == ["a1", "a2", "b1", "b2"]


def test_pieces_without_cache_key_are_cached_by_token(tmp_path):
    (tmp_path / "a").write_text("a")
    cache = ParseCache(tmp_path / "cache", Snapshot.take(str(tmp_path / "a")), "")
    for pieces in ([1, 2], [3, 2]):
        frame = partitioned(lambda n: pd.DataFrame({"n": [n]}), pieces, pd.DataFrame({"n": [0]})[:0], "read", cache)
        assert frame.compute(scheduler="synchronous")["n"].tolist() == pieces
