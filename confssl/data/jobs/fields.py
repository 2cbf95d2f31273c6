"""The columns that job readers return, when each becomes known, and which are derived from others."""

from collections.abc import Collection, Iterable, Mapping

from confssl.core.trace import DECLARED_PREFIX, GPU_FIELDS

type FieldSources = Mapping[str, Collection[str]]
"""Maps each derived field to the fields from which a reader computes it."""

SWF_FIELDS = (
    "job_id",
    "submit_time",
    "wait_time",
    "run_time",
    "allocated_cpus",
    "cpu_time_per_cpu",
    "used_memory_per_cpu",
    "requested_cpus",
    "requested_time",
    "requested_memory_per_cpu",
    "status",
    "user",
    "group",
    "executable",
    "queue",
    "partition",
    "preceding_job",
    "think_time",
)
JOB_FIELDS = (*SWF_FIELDS, "requested_memory", "used_memory", "used_cpus", *GPU_FIELDS)
CATEGORICAL_FIELDS = ("user", "group", "executable", "queue", "partition")

SKIPPED = "skipped"
"""Column with the reason why a line is not a job, or null for a job."""
MALFORMED = "not a whole record"
"""Prefix of the `SKIPPED` reason of a malformed line."""
DUPLICATE = "a copy of a record that another file holds too"
FILE = "_file"
"""Column with the index of a line's file in the trace."""
LINE = "_line"
"""Integer column that gives the file order. It is present only after a shuffle."""

# `partition` is excluded: Slurm replaces a list of partitions by the one that it selects when the job starts.
KNOWN_AT_SUBMISSION = {
    *("job_id", "submit_time", "user", "group", "executable", "queue", "preceding_job", "think_time"),
    *("requested_cpus", "requested_time", "requested_memory_per_cpu", "requested_memory", "requested_gpus"),
}
# A format records one field of each pair and the reader computes the other, so each reveals the other.
_EQUIVALENT_FIELDS = [
    {"requested_memory", "requested_memory_per_cpu"},
    {"used_memory", "used_memory_per_cpu"},
    {"used_cpus", "cpu_time_per_cpu"},
]
SWF_FIELD_SOURCES: FieldSources = {
    "requested_memory": {"requested_cpus"},
    "used_memory": {"allocated_cpus"},
    "used_cpus": {"allocated_cpus", "run_time"},
}
SACCT_FIELD_SOURCES: FieldSources = {
    "requested_memory": {"requested_cpus", "allocated_cpus"},
    "requested_memory_per_cpu": {"requested_cpus", "allocated_cpus"},
    "used_memory_per_cpu": {"allocated_cpus"},
    "cpu_time_per_cpu": {"allocated_cpus"},
    "used_cpus": {"run_time"},
}


def get_hidden_fields(computed_from: FieldSources | None, target: str, hide: Iterable[str]) -> set[str]:
    """Return `target`, the fields in `hide`, and every field that is computed from one of them."""
    hidden = {target, *hide}
    formats = [SWF_FIELD_SOURCES, SACCT_FIELD_SOURCES] if computed_from is None else [computed_from]
    derived = {field for sources in formats for field in sources if hidden.intersection(sources[field])}
    return hidden.union(derived, *(pair for pair in _EQUIVALENT_FIELDS if pair & hidden))


def select_post_submission_fields(fields: Iterable[str]) -> list[str]:
    """Return those of `fields` that are unknown when a job is submitted."""
    return [field for field in fields if field not in KNOWN_AT_SUBMISSION and not field.startswith(DECLARED_PREFIX)]


def select_feature_fields(
    features: str | Iterable[str], hidden: Collection[str], columns: Iterable[str] = ()
) -> list[str]:
    """Resolve `features` ("submit", "all" or a list) for a trace with `columns`, and exclude the `hidden` fields."""
    if isinstance(features, str):
        available = [*SWF_FIELDS, *(name for name in columns if name in GPU_FIELDS or name.startswith(DECLARED_PREFIX))]
        features = [field for field in available if features == "all" or not select_post_submission_fields([field])]
    return [field for field in features if field not in hidden]
