"""Decoding of text files, and their division into blocks of whole lines.

One sequential pass finds the offset, first line number and checksum of each block. `dask.bytes` cannot replace it: it
knows neither line numbers nor quoted line breaks, and does not split compressed or UTF-16 files. Such files have no
random access, so each machine streams them once, and keeps the blocks in its own cache directory.
"""

import codecs
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from io import BufferedIOBase
from typing import IO, cast

lazy import charset_normalizer
lazy import numpy as np
lazy import pandas as pd
lazy from fsspec.utils import infer_compression

from confssl.core.errors import InputError
from confssl.core.files import get_cache_directory
from confssl.data.io.cache import (
    CACHE_SUBDIRECTORY,
    MAX_CACHE_BYTES,
    ParseCache,
    compute_cached,
    load_entry,
    store_entry,
)
from confssl.data.io.filesystem import DECOMPRESSION_ERRORS, list_files, open_file

TYPICAL_COMPRESSION_RATIO = 8
_CHUNK_BYTES = 1 << 20
_MAX_ROW_BYTES = 16_000_000
_SPOOL_BYTES = MAX_CACHE_BYTES // 2
"""How much text one pass stores in the cache, so that it does not evict its own blocks."""
_ENCODING_HINT = 'If it is text, set encoding for this data set, such as encoding = "cp1250" or "utf-16-le".'


@dataclass(frozen=True)
class TextBlock:
    """Whole lines of one file. `start` and `size` count the bytes of the decompressed text as UTF-8."""

    url: str
    encoding: str | None = None
    delimiter: str | None = None
    """For CSV, where a quoted line break does not end a row."""
    blocksize: int = 0
    start: int = 0
    size: int | None = None
    """None for the whole file."""
    first_line: int = 1
    checksum: int = 0

    @property
    def cache_key(self) -> str:
        return f"{self.start}:{self.size} {self.encoding}"

    def read(self) -> bytes:
        """Return the lines as UTF-8, with line feeds as line breaks and without byte order marks."""
        text = b"".join(decode_file(self.url, self.encoding)) if self.size is None else self._read_range(self.size)
        return normalize_lines(text)

    def _read_range(self, size: int) -> bytes:
        if not infer_compression(self.url):
            with open_file(self.url) as file:
                file.seek(self.start)
                # The checksum matches unless the file needs transcoding, or has changed.
                if zlib.crc32(text := file.read(size)) == self.checksum:
                    return text
        if (entry := load_entry(get_cache_directory() / CACHE_SUBDIRECTORY, repr(self))) is not None:
            return entry["text"].item()
        block_text, window = None, self.start // _SPOOL_BYTES
        for block, text in _stream_blocks(self):
            if block.start // _SPOOL_BYTES > window:
                break
            if block.start // _SPOOL_BYTES == window:
                _spool_block(block, text)
                block_text = text if block == self else block_text
        if block_text is None:
            raise InputError(f"{self.url}: it changed while it was being read. Read it again once it is complete.")
        return block_text


def decode_file(url: str, encoding: str | None = None) -> Iterator[bytes]:
    """Yield the decompressed content of a text file as chunks of UTF-8."""
    with open_file(url) as file:
        try:
            yield from decode_stream(file, url, encoding)
        except DECOMPRESSION_ERRORS as error:
            raise InputError(
                f"{url}, line {_find_damaged_line(url)}: the archive is cut off or damaged here. "
                "Download or copy it again."
            ) from error


def decode_stream(file: IO[bytes], url: str, encoding: str | None) -> Iterator[bytes]:
    """Yield the content of `file` as chunks of UTF-8. This is the only decoder of users' text.

    Without `encoding`, the first chunk that is not ASCII determines it for the rest of the file. Decoding is strict.
    """
    decoder, line_number, is_first = None, 1, True
    try:
        while chunk := file.read(_CHUNK_BYTES):
            if decoder is None and (encoding or not chunk.isascii()):
                # Detection needs whole characters, and UTF-16 needs an even number of bytes.
                while chunk[-1] > 0x7F and (continuation := file.read(2)):
                    chunk += continuation
                encoding = encoding or _detect_encoding(url, chunk)
                decoder = codecs.getincrementaldecoder(encoding)()
            text = decoder.decode(chunk).encode() if decoder else chunk
            if is_first and b"\0" in text[:100].partition(b"\n")[0]:
                raise InputError(f"{url}: this is not text, or is UTF-16 without a byte order mark. {_ENCODING_HINT}")
            yield text
            line_number, is_first = line_number + _count_lines(text), False
        if decoder:
            decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        line_number += error.object[: error.start].count(b"\n")
        raise InputError(f"{url}, line {line_number}: this is not valid {encoding}. {_ENCODING_HINT}") from error
    except LookupError as error:
        raise InputError(f"encoding must be the name of a text encoding, not {encoding!r}.") from error


def _detect_encoding(url: str, content: bytes) -> str:
    # These settings turn off the scoring of natural language, which rejects tables or prefers Windows-1252 for valid
    # UTF-8. The result is then the first of the encodings in which all of `content` is valid.
    match = charset_normalizer.from_bytes(
        content,
        cp_isolation=["utf_8", "utf_16", "cp1252"],
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()
    if match is None:
        raise InputError(f"{url}: this is not text in UTF-8, UTF-16 or Windows-1252. {_ENCODING_HINT}")
    return match.encoding


def normalize_lines(text: bytes) -> bytes:
    """Convert line breaks to line feeds, and remove byte order marks, which concatenated files have at line starts."""
    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return text if text.isascii() else text.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")


def read_head(url: str, size: int, encoding: str | None = None) -> str:
    """Return the first `size` bytes of a text file, extended to the end of a line."""
    text = b""
    for chunk in decode_file(url, encoding):
        text += chunk
        if line_break := re.compile(rb"[\r\n]").search(text, size):
            return normalize_lines(text[: line_break.end()]).decode()
    return normalize_lines(text).decode()


def estimate_text_size(url: str) -> int:
    """Return the size of a file after decompression, which for an archive is an estimate."""
    size, compression = list_files(url)[url] or 0, infer_compression(url)
    if compression == "gzip" and size > 4:
        with open_file(url, decompress=False) as file:
            file.seek(size - 4)
            # The trailer gives the size of the last member only, and modulo 2**32.
            return max(int.from_bytes(file.read(4), "little"), size * TYPICAL_COMPRESSION_RATIO)
    return size * TYPICAL_COMPRESSION_RATIO if compression else size


def is_single_block(url: str, blocksize: int) -> bool:
    """Return whether a file is read whole. An archive of up to two blocks does not justify an extra pass."""
    return estimate_text_size(url) <= blocksize * (2 if infer_compression(url) else 1)


def split_text(
    url: str, blocksize: int, encoding: str | None = None, cache: ParseCache | None = None, delimiter: str | None = None
) -> list[TextBlock]:
    """Divide a text file into at least one block of about `blocksize` bytes. With `delimiter`, blocks are CSV rows."""
    whole_file = TextBlock(url, encoding, delimiter, blocksize)
    if is_single_block(url, blocksize):
        return [whole_file]

    def index_blocks() -> pd.DataFrame:
        rows = []
        for block, text in _stream_blocks(whole_file):
            rows.append((block.start, block.size, block.first_line, block.checksum))
            if infer_compression(url) and block.start < _SPOOL_BYTES:
                _spool_block(block, text)
        return pd.DataFrame(rows, columns=["start", "size", "first_line", "checksum"])

    index = compute_cached(cache, url, f"blocks {blocksize} {encoding} {delimiter}", index_blocks)
    return [replace(whole_file, **fields) for fields in index.to_dict("records")] or [whole_file]


def find_last_row_end(text: bytes | bytearray, delimiter: str | None, limit: int) -> int:
    """Return the length of the complete rows in the first `limit` bytes of `text`, which starts with a row."""
    limit -= text[limit - 1 : limit + 1] == b"\r\n"
    end = text.rfind(b"\n", 0, limit) + 1
    end = max(end, text.rfind(b"\r", end, limit) + 1)
    if delimiter is None or text.find(b'"', 0, end) < 0:
        return end
    # If every other quote starts a cell or escapes a quote, their parity shows whether the last line break is quoted.
    data = np.frombuffer(text, np.uint8, end)
    quotes = np.flatnonzero(data == ord('"'))
    preceding_bytes = data[quotes[::2][quotes[::2] > 0] - 1].tobytes()
    if len(quotes) % 2 == 0 and not preceding_bytes.translate(None, f'{delimiter}\r\n"'.encode()):
        return end
    cell = rf'(?:\xef\xbb\xbf)?+ *+(?:"(?:[^"]++|"")*+"|(?!"))[^{delimiter}\r\n]*+'
    rows = re.compile(rf"(?:{cell}(?:[{delimiter}]{cell})*+(?:\r\n?+|\n))*+".encode()).match(text, 0, end)
    return rows.end() if rows else 0


def _stream_blocks(template: TextBlock) -> Iterator[tuple[TextBlock, bytes]]:
    """Yield all blocks of the file of `template`, each with its text."""
    start, first_line = 0, 1
    for text in _stream_rows(template):
        yield replace(template, start=start, size=len(text), first_line=first_line, checksum=zlib.crc32(text)), text
        start, first_line = start + len(text), first_line + _count_lines(normalize_lines(text))


def _stream_rows(template: TextBlock) -> Iterator[bytes]:
    buffer, size, max_size = bytearray(), template.blocksize, max(template.blocksize, _MAX_ROW_BYTES)
    for chunk in decode_file(template.url, template.encoding):
        buffer += chunk
        while len(buffer) > size:
            # A row above the limit has an unclosed quote, which the CSV reader reports.
            end = find_last_row_end(buffer, template.delimiter if size <= max_size else None, size)
            if end:
                yield buffer.take_bytes(end)
            size = template.blocksize if end else 2 * size
    if buffer:
        yield buffer.take_bytes()


def _count_lines(text: bytes) -> int:
    """Count line feeds, several times faster than `bytes.count`."""
    chunks = np.array_split(np.frombuffer(text, np.uint8), len(text) // _CHUNK_BYTES + 1)
    return sum(int(np.count_nonzero(chunk == ord("\n"))) for chunk in chunks)


def _spool_block(block: TextBlock, text: bytes) -> None:
    store_entry(get_cache_directory() / CACHE_SUBDIRECTORY, repr(block), pd.DataFrame({"text": [text]}))


def _find_damaged_line(url: str) -> int:
    line_number = 1
    with open_file(url) as file, suppress(*DECOMPRESSION_ERRORS):
        while chunk := cast(BufferedIOBase, file).read1(1 << 16):
            line_number += chunk.count(b"\n")
    return line_number
