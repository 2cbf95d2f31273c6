"""The reader for the BitBrains VM traces (GWA-T-12)."""

import re
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
lazy import dask.dataframe as dd

from confssl.config.dataset import DatasetConfig
from confssl.core.protocols import BLOCKSIZE, Reader
from confssl.data.io.cache import ParseCache
from confssl.data.io.filesystem import PathLike, resolve_url
from confssl.data.io.partitions import SeriesFormat, read_series

_COLUMNS = {
    "Timestamp [ms]": "timestamp",  # In seconds, whatever the header says.
    "CPU cores": "cores",
    "CPU capacity provisioned [MHZ]": "cpu_capacity_mhz",
    "CPU usage [MHZ]": "cpu_usage_mhz",
    "CPU usage [%]": "cpu_usage_percent",
    "Memory capacity provisioned [KB]": "memory_kb",
    "Memory usage [KB]": "memory_usage_kb",
    "Disk read throughput [KB/s]": "disk_read_kbs",
    "Disk write throughput [KB/s]": "disk_write_kbs",
    "Network received throughput [KB/s]": "network_received_kbs",
    "Network transmitted throughput [KB/s]": "network_sent_kbs",
}
_VM_FILE = re.compile(r"(?:([^/]*)/+)?(\d+)\.csv(?:\.gz)?$")


class BitbrainsReader(Reader):
    kind = "measurements"
    keys = ("month", "encoding")

    def scan(self, url: str, card: DatasetConfig) -> dd.DataFrame:
        return read_bitbrains(url, card.month, self.blocksize, self.label, self.cache, card.encoding)


def read_bitbrains(
    path: PathLike,
    month: str | None = None,
    blocksize: int = BLOCKSIZE,
    label: str = "read_bitbrains",
    cache: ParseCache | None = None,
    encoding: str | None = None,
) -> dd.DataFrame:
    """Read one row per sample of each VM, from the zip archive as downloaded or from a directory.

    `month`, such as ``"2013-7"``, selects the files in the directory of that name.
    """
    description, columns = f"BitBrains files such as {month or '2013-7'}/1.csv", dict.fromkeys(_COLUMNS, pa.float64())
    series_format = SeriesFormat(description, ";", columns, partial(_is_vm_file, month), _convert_samples)
    return read_series(resolve_url(path), series_format, blocksize, label, cache, encoding)


def _is_vm_file(month: str | None, url: str) -> bool:
    match = _VM_FILE.search(url)
    return match is not None and month in (None, match[1])


def _convert_samples(url: str, table: pa.Table) -> pa.Table:
    match = _VM_FILE.search(url)
    table = table.rename_columns(list(_COLUMNS.values()))
    cores = pc.if_else(pc.greater(table["cores"], 0), table["cores"], None)
    table = table.append_column("core_speed_mhz", pc.divide(table["cpu_capacity_mhz"], cores))
    return table.add_column(0, "vm", pa.repeat(int(match[2]) if match else 0, len(table)))
