"""Time and peak memory of each reader, on one core."""

from pathlib import Path

import dask.dataframe  # noqa: F401 (keeps the import out of the timings)

import confssl
from confssl.data.simulated_gateway import simulate_gateway
from confssl.data.simulated_jobs import simulate_jobs

from .common import TimedBenchmark, find_dataset, write_sacct, write_series

_FILES = {"swf": "jobs.swf", "sacct": "sacct.txt", "table": "gateway.csv", "bitbrains": "2013-7", "supercloud": "."}
_ROWS, _LONG_TRACE_ROWS = 60_000, 200_000


def _read_file(reader: str, path: str) -> None:
    getattr(confssl, f"read_{reader}")(path).compute(scheduler="synchronous")


class Readers(TimedBenchmark):
    params = (list(_FILES),)
    param_names = ("reader",)

    def setup_cache(self) -> None:
        Path("jobs.swf").write_text(simulate_jobs(_ROWS))
        simulate_gateway(_ROWS).to_csv("gateway.csv", index=False)
        write_series(Path(), _ROWS)
        write_sacct(Path("sacct.txt"), _ROWS)

    def time_read(self, reader: str) -> None:
        _read_file(reader, _FILES[reader])


class LongTraces:
    """With fewer rows, the peak would be that of the imports."""

    params = (["swf", "sacct"],)
    param_names = ("reader",)

    def setup_cache(self) -> None:
        Path("jobs.swf").write_text(simulate_jobs(_LONG_TRACE_ROWS))
        write_sacct(Path("sacct.txt"), _LONG_TRACE_ROWS)

    def peakmem_read(self, reader: str) -> None:
        _read_file(reader, _FILES[reader])


class RealTraces(TimedBenchmark):
    params = (["ricc", "bitbrains"],)
    param_names = ("data set",)

    def setup(self, name: str) -> None:
        self.reader, self.path = "swf" if name == "ricc" else name, find_dataset(name)

    def time_read(self, _: str) -> None:
        _read_file(self.reader, self.path)

    def peakmem_read(self, _: str) -> None:
        _read_file(self.reader, self.path)
