import bz2
import gzip

import numpy as np
import pytest

from confssl import InputError
from confssl.data.io import text as text_module
from confssl.data.io.cache import ParseCache, Snapshot
from confssl.data.io.text import read_head, split_text

TEXT = b"".join(b"%d %d\n" % (n, v) for n, v in enumerate(np.random.default_rng(0).integers(0, 10**12, 100_000)))
SINGLE_BLOCK = 10**9


def join_blocks(blocks):
    texts = [block.read() for block in blocks]
    first_lines = np.cumsum([1, *(text.count(b"\n") for text in texts[:-1])])
    assert [block.first_line - blocks[0].first_line + 1 for block in blocks] == first_lines.tolist()
    return b"".join(texts)


def read_text(path, blocksize=SINGLE_BLOCK, encoding=None):
    return join_blocks(split_text(str(path), blocksize, encoding)).decode()


def compress_in_members(text):
    return b"".join(gzip.compress(text[start : start + 300_000], 1) for start in range(0, len(text), 300_000))


@pytest.fixture
def decoded_urls(monkeypatch):
    """One entry for each pass over a file."""
    urls, decode_file = [], text_module.decode_file
    monkeypatch.setattr(text_module, "decode_file", lambda url, *rest: urls.append(url) or decode_file(url, *rest))
    return urls


@pytest.mark.parametrize(
    ("name", "compress"), [("jobs.gz", gzip.compress), ("jobs.gz", compress_in_members), ("jobs.bz2", bz2.compress)]
)
def test_archive_is_decompressed_once_per_cache_directory(tmp_path, monkeypatch, decoded_urls, name, compress):
    (tmp_path / name).write_bytes(compress(TEXT))
    blocks = split_text(str(tmp_path / name), 100_000)
    assert len(blocks) == len(TEXT) // 100_000 + 1
    assert join_blocks(blocks) == TEXT
    assert len(decoded_urls) == 1
    monkeypatch.setenv("CONFSSL_CACHE", str(tmp_path / "another machine"))
    assert b"".join([block.read() for block in reversed(blocks)][::-1]) == TEXT
    assert len(decoded_urls) == 2


def test_decoded_blocks_count_towards_limit_of_trace_cache(tmp_path, monkeypatch):
    (path := tmp_path / "jobs.gz").write_bytes(gzip.compress(TEXT, 1))
    monkeypatch.setenv("CONFSSL_CACHE", str(tmp_path / "cache"))
    split_text(str(path), 500_000)
    assert {entry.parent.name for entry in tmp_path.rglob("confssl-*")} == {"traces"}


def test_archive_is_read_without_writable_cache(tmp_path, monkeypatch):
    (path := tmp_path / "jobs.gz").write_bytes(gzip.compress(TEXT, 1))
    monkeypatch.setenv("CONFSSL_CACHE", str(path / "not a directory"))
    assert read_text(path, 500_000) == TEXT.decode()


def test_archive_larger_than_spool_limit_is_read_in_several_passes(tmp_path, monkeypatch, decoded_urls):
    monkeypatch.setattr(text_module, "_SPOOL_BYTES", len(TEXT) // 3 + 1)
    (path := tmp_path / "jobs.gz").write_bytes(gzip.compress(TEXT, 1))
    assert read_text(path, 100_000) == TEXT.decode()
    assert len(decoded_urls) == 3


@pytest.mark.parametrize("damage", [lambda a: a[: len(a) // 2], lambda a: a[:-3], lambda a: a[:-8] + b"1234" + a[-4:]])
def test_damaged_archive_is_rejected(tmp_path, damage):
    (tmp_path / "jobs.gz").write_bytes(damage(gzip.compress(TEXT, 1)))
    with pytest.raises(InputError, match=r"jobs\.gz(, line \d{5,6}: the archive is cut off|.*CRC)"):
        split_text(str(tmp_path / "jobs.gz"), 100_000)


def test_block_index_is_cached_by_content(tmp_path, decoded_urls):
    path, lines = tmp_path / "jobs.gz", [b"%d\n" % number for number in range(100_000)]

    def split_cached():
        return split_text(str(path), 100_000, cache=ParseCache(tmp_path / "cache", Snapshot.take(str(path)), ""))

    for version, text in enumerate([b"".join(lines), b"".join(lines[::-2])], 1):
        path.write_bytes(gzip.compress(text))
        first, second = split_cached(), split_cached()
        assert first == second and len(second) > 2
        assert len({block.cache_key for block in second}) == len(second)
        assert join_blocks(second) == text
        assert len(list((tmp_path / "cache").iterdir())) == len(decoded_urls) == version


def test_block_of_changed_file_is_rejected(tmp_path):
    (path := tmp_path / "jobs").write_bytes(TEXT)
    blocks = split_text(str(path), 1_000_000)
    path.write_bytes(TEXT[:-2] + b"x\n")
    with pytest.raises(InputError, match="changed while it was being read"):
        blocks[-1].read()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("word", ["José Josè", "é", "5 €", "°C", "1\u00a0000", "ÉÈ"])
def test_encoding_of_small_file_is_detected(tmp_path, encoding, word):
    for text in (f"a,y\n{word},1\n", f"; {word}\n1 -1 -1\n", f"{word}|{word}|[1-3%2]\n" * 900):
        (tmp_path / "t").write_bytes(text.encode(encoding))
        assert read_text(tmp_path / "t") == text


@pytest.mark.parametrize("blocksize", [300_000, SINGLE_BLOCK])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("offset", [2**20 - 4, 1_500_000])
def test_first_non_ascii_byte_may_be_late(tmp_path, encoding, blocksize, offset):
    text = TEXT[:offset].decode() + "José\nJosè\n" + TEXT.decode() + "Müller\n"
    (tmp_path / "t").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "t", blocksize) == text


@pytest.mark.parametrize("blocksize", [20, SINGLE_BLOCK])
@pytest.mark.parametrize("encoding", ["cp1250", "utf-16-le", "shift_jis"])
def test_declared_encoding_is_used(tmp_path, encoding, blocksize):
    text = ("表示\n" if encoding == "shift_jis" else "Łukasz\n") * 9
    (tmp_path / "t").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "t", blocksize, encoding) == text
    assert read_head(str(tmp_path / "t"), 2, encoding) == text[: len(text) // 9]


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        ("é\n".encode() + TEXT + b"\xe9\n", None, "line 100002: this is not valid utf_8.*set encoding"),
        (b"a\nJos\xe9\n", "utf-8", "line 2: this is not valid utf-8"),
        ("a,y\n".encode("utf-16-le"), None, "UTF-16 without a byte order mark.*set encoding"),
        (b"a\n\x81\n", None, "not text in UTF-8, UTF-16 or Windows-1252"),
        (b"a\n", "utf-9", "encoding must be the name of a text encoding, not 'utf-9'"),
    ],
    ids=["mixed", "declared", "no mark", "undefined byte", "unknown name"],
)
def test_undecodable_file_is_rejected(tmp_path, content, encoding, message):
    (tmp_path / "t").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_text(tmp_path / "t", encoding=encoding)


@pytest.mark.parametrize("blocksize", [1, 4, 5, SINGLE_BLOCK])
def test_line_breaks_and_byte_order_marks_are_normalized(tmp_path, blocksize):
    (tmp_path / "t").write_bytes("\ufeffabc\r\nd\re\n\r\n\ufefff".encode())
    assert read_text(tmp_path / "t", blocksize) == "abc\nd\ne\n\nf"
