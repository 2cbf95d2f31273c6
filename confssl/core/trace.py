"""The in-memory form of a job trace, and the quantities that can be predicted from it."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

lazy import numpy as np
lazy import pandas as pd

type _DataFrame = pd.DataFrame
"""`dataclass` evaluates annotations but not aliases, so reading `TARGETS` does not import pandas."""

DECLARED_PREFIX = "known_"
"""Prefix of the fields that come from a job table's `known_at_submission` columns."""
GPU_FIELDS = ("requested_gpus", "allocated_gpus")
NON_NEGATIVE_FIELDS = (
    *("wait_time", "run_time", "allocated_cpus", "cpu_time_per_cpu", "used_memory_per_cpu"),
    *("requested_cpus", "requested_time", "requested_memory_per_cpu"),
)
POSITION = "_position"
"""Column of a shard: the job's index in the whole trace, in submission order."""
SLICE = "_slice"
"""Column of a shard: the time slice of a user with very many jobs, or 0 for a user who is not sliced."""
CONTEXT = "_context"
"""Column of a shard: whether the row is a copy of an earlier slice's job, which serves only as history."""


@dataclass(frozen=True)
class Target:
    """A job field that the demand study can predict."""

    name: str
    request_field: str
    """The field in which the user requests it."""
    unit: str
    is_allocation: bool = False
    """True for a size that is fixed when the job starts, False for a usage that is known when it ends."""
    is_time: bool = False
    killed_state: str | None = None
    """Slurm's state for a job that exceeded its limit, or None if there is no such limit."""
    allocation_field: str | None = None
    """The field with the amount that the scheduler allocated."""
    reserved_unit: str = "CPU-seconds"
    """The unit of a reservation after weighting by job size."""
    is_optional: bool = False
    """Whether a request of 0 means none of the resource. Otherwise it means no limit."""


TARGETS = {
    target.name: target
    for target in (
        Target("allocated_cpus", "requested_cpus", "CPUs", True, allocation_field="allocated_cpus"),
        Target("allocated_gpus", "requested_gpus", "GPUs", True, allocation_field="allocated_gpus", is_optional=True),
        Target("run_time", "requested_time", "s", is_time=True, killed_state="TIMEOUT"),
        Target(
            "used_memory",
            "requested_memory",
            "KB",
            killed_state="OUT_OF_MEMORY",
            allocation_field="allocated_memory",
            reserved_unit="KB-seconds",
        ),
        Target("used_cpus", "requested_cpus", "CPUs", allocation_field="allocated_cpus"),
    )
}


@dataclass(frozen=True)
class Trace:
    """A whole trace or one shard of it, sorted by submission time and then by file order."""

    name: str
    jobs: _DataFrame
    notes: list[Any]
    """The counts of the lines that were read and dropped, as `confssl.data.notes.Note`."""
    computed_from: Mapping[str, Collection[str]] | None = None
    """The source fields of each field that the reader derives."""
    total_job_count: int | None = None
    """For a shard, the length of the whole trace."""
    first_requests: Mapping[str, int] | None = None
    """For a shard, the result of `find_first_requests` on the whole trace."""

    def __len__(self) -> int:
        return len(self.jobs)

    def __sizeof__(self) -> int:
        return int(self.jobs.memory_usage().sum())

    def __getitem__(self, field: str) -> np.ndarray:
        """Return a numeric field as floats, with NaN for missing values."""
        return self.jobs[field].to_numpy(dtype=float, na_value=np.nan)

    @cached_property
    def positions(self) -> np.ndarray:
        """Each job's index in the whole trace."""
        return self.jobs[POSITION].to_numpy() if POSITION in self.jobs else np.arange(len(self))

    @cached_property
    def is_context(self) -> np.ndarray:
        """Mask of the rows that serve only as history, and belong to another slice."""
        return self.jobs[CONTEXT].to_numpy(bool) if CONTEXT in self.jobs else np.zeros(len(self), dtype=bool)

    @cached_property
    def is_invalid(self) -> np.ndarray:
        """Mask of the jobs with a negative or infinite time, size or amount of memory."""
        columns = (self[field] for field in NON_NEGATIVE_FIELDS)
        return np.logical_or.reduce([(values < 0) | np.isinf(values) for values in columns])

    def find_first_requests(self) -> Mapping[str, int]:
        """Return the position of the first job of the whole trace that requests CPUs, and of the first for GPUs."""
        if self.first_requests is not None:
            return self.first_requests
        fields = (target.request_field for target in TARGETS.values() if target.is_allocation)
        positions = {field: self.positions[~np.isnan(self[field])] for field in fields if field in self.jobs}
        return {field: int(matches[0]) for field, matches in positions.items() if len(matches)}

    def get_start_times(self) -> np.ndarray:
        """Return the start times. A missing wait time counts as 0."""
        return self["submit_time"] + np.fmax(self["wait_time"], 0)

    def get_end_times(self) -> np.ndarray:
        """Return the end times, which for a suspended job are later than the start plus the run time."""
        earliest = self.get_start_times() + self["run_time"]
        if "end_time" not in self.jobs:
            return earliest
        return np.where(self["end_time"] > earliest, self["end_time"], earliest)

    def get_valid_targets(self, target: str) -> np.ndarray:
        """Return `target`, with NaN for the jobs that are invalid or had no CPUs, and so never ran."""
        return np.where(self.is_invalid | (self["allocated_cpus"] == 0), np.nan, self[target])

    def get_requests(self, target: str, hidden_fields: Collection[str] = ()) -> np.ndarray:
        """Return each job's request for `target`, with NaN where it is missing, unlimited or hidden."""
        field = TARGETS[target].request_field
        return np.full(len(self), np.nan) if field in hidden_fields else mask_unset(self[field], target)

    def get_allocations(self, target: str) -> np.ndarray:
        """Return the amount of `target` that the scheduler allocated to each job, or NaN."""
        field = TARGETS[target].allocation_field
        return mask_unset(self[field]) if field and field in self.jobs else np.full(len(self), np.nan)

    def get_processor_counts(self, processor: str) -> np.ndarray:
        """Return each job's allocated, or else requested, number of processors of type "CPU" or "GPU"."""
        allocated, requested = (mask_unset(self[f"{kind}_{processor.lower()}s"]) for kind in ("allocated", "requested"))
        return np.where(np.isnan(allocated), requested, allocated)

    def get_job_weights(self, target: str, processor: str) -> np.ndarray:
        """Return the factor by which a reservation is weighted: processors for a time, and otherwise run time."""
        return self.get_processor_counts(processor) if TARGETS[target].is_time else self["run_time"]


def mask_unset(amounts: np.ndarray, target: str | None = None) -> np.ndarray:
    """Replace the requests or allocations that are not positive and finite by NaN. An optional `target` keeps 0."""
    is_set = amounts >= 0 if target and TARGETS[target].is_optional else amounts > 0
    return np.where(is_set & np.isfinite(amounts), amounts, np.nan)


def merge_value_counts(shard_counts: Iterable[pd.Series]) -> pd.Series:
    """Add up the `value_counts` of several shards. The result is sorted by value."""
    counts = pd.concat(shard_counts)
    return counts.groupby(level=counts.index.names if counts.index.nlevels > 1 else 0).sum()


def compute_quantile(counts: pd.Series, quantile: float) -> float:
    """Return `np.quantile` of the values that `counts`, a `value_counts` sorted by value, stands for.

    >>> compute_quantile(pd.Series({1.0: 2, 4.0: 1, 9.0: 1}), 0.5)
    2.5
    """
    cumulative_counts = counts.to_numpy().cumsum()
    rank = (cumulative_counts[-1] - 1) * quantile
    neighbours = np.searchsorted(cumulative_counts, [np.floor(rank), np.ceil(rank)], side="right")
    return float(np.quantile(counts.index.to_numpy()[neighbours], rank % 1))
