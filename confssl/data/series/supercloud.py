"""The reader for the CPU time series of the MIT Supercloud data set."""

import re

import pyarrow as pa
import pyarrow.compute as pc
lazy import dask.dataframe as dd

from confssl.config.dataset import DatasetConfig
from confssl.core.protocols import BLOCKSIZE, Reader
from confssl.data.io.cache import ParseCache
from confssl.data.io.filesystem import PathLike, resolve_url
from confssl.data.io.partitions import SeriesFormat, read_series

_COLUMNS = {
    "EpochTime": "timestamp",
    "CPUFrequency": "cpu_frequency",
    "CPUTime": "cpu_time",
    "CPUUtilization": "cpu_utilization",
    "RSS": "rss_kb",
    "VMSize": "vm_size_kb",
    "ReadMB": "read_mb",
    "WriteMB": "write_mb",
}
_JOB_FILE = re.compile(r"([^/]*)-timeseries\.csv(?:\.gz)?$")


class SupercloudReader(Reader):
    kind = "measurements"
    keys = ("fewest_groups", "encoding")

    def scan(self, url: str, card: DatasetConfig) -> dd.DataFrame:
        return read_supercloud(url, self.blocksize, self.label, self.cache, card.encoding)


def read_supercloud(
    path: PathLike,
    blocksize: int = BLOCKSIZE,
    label: str = "read_supercloud",
    cache: ParseCache | None = None,
    encoding: str | None = None,
) -> dd.DataFrame:
    """Read one row per sample of each job's batch step, from a ``<job>-timeseries.csv`` file or a directory of them."""
    description = "Supercloud files such as 123-timeseries.csv"
    columns = {"Step": pa.string(), **dict.fromkeys(_COLUMNS, pa.float64())}
    series_format = SeriesFormat(description, ",", columns, _is_job_file, _convert_samples)
    return read_series(resolve_url(path), series_format, blocksize, label, cache, encoding)


def _is_job_file(url: str) -> bool:
    return bool(_JOB_FILE.search(url))


def _convert_samples(url: str, table: pa.Table) -> pa.Table:
    match = _JOB_FILE.search(url)
    table = table.filter(pc.equal(table["Step"], "batch")).drop_columns("Step")
    table = table.rename_columns(list(_COLUMNS.values()))
    table = table.append_column("read_write_mb", pc.add(table["read_mb"], table["write_mb"]))
    return table.add_column(0, "job", pa.repeat(match[1] if match else "", len(table)))
