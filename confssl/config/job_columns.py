"""The `fields` key of a data set configuration: the column, unit and format of each field of a job table."""

import re
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from confssl.config.schema import ConfigModel, Names
from confssl.core.errors import suggest_choice

SECONDS_PER_UNIT = {"seconds": 1.0, "minutes": 60.0, "hours": 3600.0, "days": 86400.0}
SECONDS_PER_UNIT |= {"milliseconds": 1e-3, "microseconds": 1e-6, "nanoseconds": 1e-9}
SECONDS_PER_UNIT |= dict(zip(("s", "min", "h", "d", "ms", "us", "ns"), SECONDS_PER_UNIT.values(), strict=True))
# Schedulers use powers of 1024 for all of these suffixes.
KILOBYTES_PER_UNIT = {"bytes": 1 / 1024, "B": 1 / 1024} | {
    prefix + suffix: 1024.0**power for power, prefix in enumerate("KMGT") for suffix in ("B", "iB", "i", "")
}
_COUNTS_PER_UNIT = {"cores": 1.0, "millicores": 1e-3, "thousandths": 1e-3, "percent": 0.01}

TIMESTAMP_FIELDS = ("submit_time", "start_time", "end_time")
DURATION_FIELDS = ("wait_time", "run_time", "requested_time", "think_time", "cpu_time", "cpu_time_per_cpu")
MEMORY_FIELDS = (
    "requested_memory",
    "requested_memory_per_cpu",
    "used_memory",
    "used_memory_per_cpu",
    "allocated_memory",
)
COUNT_FIELDS = ("requested_cpus", "allocated_cpus", "used_cpus", "requested_gpus", "allocated_gpus")
UNITS_BY_FIELD = {
    **dict.fromkeys((*TIMESTAMP_FIELDS, *DURATION_FIELDS), SECONDS_PER_UNIT),
    **dict.fromkeys(MEMORY_FIELDS, KILOBYTES_PER_UNIT),
    **dict.fromkeys(COUNT_FIELDS, _COUNTS_PER_UNIT),
}
_OUTCOME_FIELDS = (
    *("start_time", "end_time", "wait_time", "run_time", "state", "status", "exit_code"),
    *("cpu_time", "cpu_time_per_cpu", "used_cpus", "used_memory", "used_memory_per_cpu"),
)
_ALLOCATION_FIELDS = ("allocated_cpus", "allocated_gpus", "allocated_memory", "partition")


class ColumnConfig(ConfigModel):
    """The source column of one field. A string is shorthand for `{column = ...}`."""

    column: Annotated[str, Field(min_length=1)]
    unit: str | None = None
    format: str | None = None
    """The `strptime` format of timestamps."""
    values: dict[str, str] = Field(default_factory=dict)
    """Maps the table's state labels to Slurm states."""
    optional: bool = False
    """Whether a file may lack the column."""

    @model_validator(mode="before")
    @classmethod
    def _accept_column_name(cls, value: Any) -> Any:
        return {"column": value} if isinstance(value, str) else value

    @property
    def unit_factor(self) -> float:
        """The factor that converts `unit` to seconds, KB or a count."""
        factors = SECONDS_PER_UNIT | KILOBYTES_PER_UNIT | _COUNTS_PER_UNIT
        return {name.casefold(): factor for name, factor in factors.items()}[self.unit.casefold()] if self.unit else 1.0


class JobColumns(ConfigModel):
    """Maps job fields to the columns of a job table."""

    job_id: ColumnConfig | None = None
    user: ColumnConfig | None = None
    group: ColumnConfig | None = None
    executable: ColumnConfig | None = None
    queue: ColumnConfig | None = None
    partition: ColumnConfig | None = None
    submit_time: ColumnConfig
    start_time: ColumnConfig | None = None
    end_time: ColumnConfig | None = None
    wait_time: ColumnConfig | None = None
    run_time: ColumnConfig | None = None
    requested_time: ColumnConfig | None = None
    requested_cpus: ColumnConfig | None = None
    requested_gpus: ColumnConfig | None = None
    requested_memory: ColumnConfig | None = None
    requested_memory_per_cpu: ColumnConfig | None = None
    allocated_cpus: ColumnConfig | None = None
    allocated_gpus: ColumnConfig | None = None
    allocated_memory: ColumnConfig | None = None
    used_cpus: ColumnConfig | None = None
    cpu_time: ColumnConfig | None = None
    cpu_time_per_cpu: ColumnConfig | None = None
    used_memory: ColumnConfig | None = None
    used_memory_per_cpu: ColumnConfig | None = None
    state: ColumnConfig | None = None
    status: ColumnConfig | None = None
    exit_code: ColumnConfig | None = None
    preceding_job: ColumnConfig | None = None
    think_time: ColumnConfig | None = None
    known_at_submission: Names = ()

    @property
    def mapped(self) -> dict[str, ColumnConfig]:
        """The fields that have a column."""
        return {field: column for field, column in self if isinstance(column, ColumnConfig)}

    @property
    def declared(self) -> dict[str, str]:
        """The `known_at_submission` columns, keyed by a name that is valid in an expression."""
        return {re.sub(r"\W+", "_", column.strip().lower()): column for column in self.known_at_submission}

    def find_fields(self, column: str) -> list[str]:
        """Return the fields that are read from `column`."""
        words = column.casefold().split()
        return [field for field, config in self.mapped.items() if config.column.casefold().split() == words]

    def make_outcomes_optional(self) -> Self:
        """Return a copy for files of new jobs, in which the id, outcome and allocation columns are optional."""
        fields = self.mapped.keys() & {"job_id", *_OUTCOME_FIELDS, *_ALLOCATION_FIELDS}
        optional = {field: self.mapped[field].model_copy(update={"optional": True}) for field in fields}
        return self.model_copy(update=optional)

    @model_validator(mode="after")
    def _check_column_options(self) -> Self:
        for field, config in self.mapped.items():
            if config.unit and field not in UNITS_BY_FIELD:
                raise ValueError(f"{field} takes no unit, but unit is {config.unit!r}. Remove it.")
            if config.unit and config.unit.casefold() not in map(str.casefold, UNITS_BY_FIELD[field]):
                hint = suggest_choice(config.unit, UNITS_BY_FIELD[field])
                raise ValueError(f"{field} cannot be in {config.unit!r}. {hint}")
            if config.format and field not in TIMESTAMP_FIELDS:
                raise ValueError(f"format applies to {', '.join(TIMESTAMP_FIELDS)}, not to {field}.")
            if config.values and field != "state":
                raise ValueError(f"values applies to state, not to {field}.")
        if self.end_time and not (self.start_time or self.wait_time or self.run_time):
            raise ValueError("end_time alone does not determine the run time. Add start_time, wait_time or run_time.")
        return self

    @model_validator(mode="after")
    def _check_leakage(self) -> Self:
        for field, config in self.mapped.items():
            for other in self.find_fields(config.column) if field in _OUTCOME_FIELDS else ():
                # In a log without a queue, each job starts when it is submitted.
                is_immediate_start = (field, other) == ("start_time", "submit_time")
                if other not in (*_OUTCOME_FIELDS, *_ALLOCATION_FIELDS) and not is_immediate_start:
                    raise ValueError(
                        f"column {config.column!r} cannot be both {other}, which is known at submission, "
                        f"and {field}, which is known only afterwards. Remove one."
                    )
        for column in self.known_at_submission:
            if fields := self.find_fields(column):
                raise ValueError(f"column {column!r} is mapped to {fields[0]}. Remove it from known_at_submission.")
        if len(self.declared) < len(self.known_at_submission):
            raise ValueError("two names in known_at_submission have the same letters and digits. Remove or rename one.")
        return self
