"""Writes and reads small exports."""

from confssl.config.dataset import DatasetConfig
from confssl.core.protocols import BLOCKSIZE
from confssl.data.jobs.fields import LINE
from confssl.data.jobs.sacct.reader import SacctReader
from tests.helpers import compute_frame


def format_export(records, columns=None):
    columns = columns or list(dict.fromkeys(name for fields in records for name in fields))
    lines = [columns, *([str(fields.get(name, "")) for name in columns] for fields in records)]
    return "\n".join(map("|".join, lines)) + "\n"


def scan_sacct(path, blocksize=BLOCKSIZE, **keys):
    return SacctReader(blocksize).scan(str(path), DatasetConfig(path="", **keys))


def scan_in_order(path, **options):
    """Return the row of every line, in file order."""
    rows = compute_frame(scan_sacct(path, **options))
    return rows.sort_values(LINE, ignore_index=True).drop(columns=LINE) if LINE in rows else rows
