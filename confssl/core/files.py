"""Output files: atomic writes, the protection of inputs, CSV that is safe in a spreadsheet, and the cache location."""

import io
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from platformdirs import user_cache_path
lazy import pandas as pd
lazy import pyarrow as pa
lazy from pyarrow import csv

from confssl.core.errors import InputError, RunError

CHECKSUMS_FILE_NAME = ".confssl.sha256"
"""Lists the files that runs wrote in its directory."""
_FORMULA_START = "[-=+@\t\r]"
# Numbers, and dashes for a missing value, are not formulas. Text that already looks escaped is escaped again.
_FORMULA = re.compile(rf"(?!(?:[-+][\d.,]*\d(?:[eE][-+]?\d+)?|--?)\Z)'*{_FORMULA_START}")
_NEEDS_QUOTES = re.compile(r'[",\r\n]')
ESCAPED_FORMULA = f"^'('*{_FORMULA_START})"


@contextmanager
def atomic_write(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` on success, and inherits its group and permissions.

    With `durable`, the content is flushed to disk first.
    """
    if path.exists() and not path.is_file():
        yield path  # A device or a pipe, such as /dev/null.
        return
    path = path.resolve()
    temporary_path = path.with_name(f".{uuid4().hex[:8]}.draft.{path.name}")
    try:
        temporary_path.touch(0o600 if path.exists() else 0o666)
        yield temporary_path
        if durable:
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            with suppress(PermissionError, AttributeError):
                os.chown(temporary_path, -1, path.stat().st_gid)
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def check_not_input(output: Path, inputs: Iterable[str | os.PathLike[str]]) -> None:
    """Raise if `output` is one of `inputs` under any name, or a file in an input directory."""
    if not output.is_file():
        return
    for url in (line for path in inputs for line in os.fspath(path).split("\n")):
        # In a chained URL, such as zip://runs.csv::file:///data.zip, the local file comes last.
        local_path = Path(url.rpartition("::")[2].removeprefix("file://")).expanduser()
        if local_path.exists() and any(map(local_path.samefile, [output, *output.resolve().parents])):
            raise InputError(f"{output} is an input of this command, and is never replaced. Choose another --out.")


@contextmanager
def translate_write_errors(destination: Path | str) -> Iterator[None]:
    """Convert an `OSError` to a `RunError` that names `destination`."""
    try:
        yield
    except BrokenPipeError:
        raise  # The consumer, such as `head`, closed the pipe on purpose.
    except OSError as error:
        raise RunError(f"{destination} could not be written: {error.strerror or error}.") from error


def get_cache_directory() -> Path:
    return Path(os.environ.get("CONFSSL_CACHE") or user_cache_path("confssl")).absolute()


def unescape_formula(text: str) -> str:
    """Remove the apostrophe that `format_csv` adds, so that a flag such as -O2 reads back as the same category."""
    return re.sub(ESCAPED_FORMULA, r"\1", text) if text.startswith("'") else text


def _escape_formula(value: object) -> str:
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else str(value)


def format_csv(table: pd.DataFrame, header: bool = True) -> str:
    """Format `table` as CSV without its index, escaping text that a spreadsheet would evaluate."""
    columns, quoting = [], "none"
    for _, column in table.items():
        if column.dtype.kind in "iuf":
            columns.append(pa.array(column, from_pandas=True))
        else:
            codes, distinct_values = column.factorize()
            texts = [_escape_formula(value) for value in distinct_values.tolist()]
            columns.append(pa.array(texts, pa.string()).take(pa.array(codes, mask=codes < 0)))
            quoting = "needed" if _NEEDS_QUOTES.search("".join(texts)) else quoting
    body, options = io.BytesIO(), csv.WriteOptions(include_header=False, quoting_style=quoting)
    csv.write_csv(pa.table(columns, [""] * len(columns)), body, options)
    header_line = table[:0].rename(columns=_escape_formula).to_csv(index=False, header=header, lineterminator="\n")
    return header_line + body.getvalue().decode()
