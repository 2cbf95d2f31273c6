"""Advice for a single job: parses its resource request as sbatch does, and returns the advice as an sbatch option."""

import argparse
import getpass
import math
import re
import shlex
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import NoReturn

lazy import numpy as np
lazy import pandas as pd

from confssl.core.errors import InputError, suggest_choice
lazy from confssl.core.trace import DECLARED_PREFIX, POSITION, TARGETS, Trace
lazy from confssl.data.jobs.sacct.values import STRING_DTYPE, TIME_LIMIT_PATTERN, parse_time_limit
lazy from confssl.inference.job_model import JobModel

type SbatchOptions = dict[str, str]
"""Unparsed option values, keyed by the option's long name with underscores."""

# The aliases of each option, and the environment variable that sets it.
_OPTIONS: dict[str, tuple[tuple[str, ...], str]] = {
    "user": ((), ""),
    "submit_time": ((), ""),
    "job_name": (("-J",), "SBATCH_JOB_NAME"),
    "account": (("-A",), "SBATCH_ACCOUNT"),
    "qos": (("-q",), "SBATCH_QOS"),
    "partition": (("-p",), "SBATCH_PARTITION"),
    "time": (("-t",), "SBATCH_TIMELIMIT"),
    "nodes": (("-N",), ""),
    "ntasks": (("-n",), ""),
    "ntasks_per_node": (("--tasks-per-node",), ""),
    "ntasks_per_gpu": ((), ""),
    "sockets_per_node": ((), ""),
    "mincpus": ((), ""),
    "cpus_per_task": (("-c",), ""),
    "cpus_per_gpu": ((), "SBATCH_CPUS_PER_GPU"),
    "mem": ((), "SBATCH_MEM_PER_NODE"),
    "mem_per_cpu": ((), "SBATCH_MEM_PER_CPU"),
    "mem_per_gpu": ((), "SBATCH_MEM_PER_GPU"),
    "gpus": (("-G",), "SBATCH_GPUS"),
    "gpus_per_node": ((), "SBATCH_GPUS_PER_NODE"),
    "gpus_per_task": ((), "SBATCH_GPUS_PER_TASK"),
    "gpus_per_socket": ((), ""),
    "gres": ((), "SBATCH_GRES"),
    "tres_per_task": ((), "SBATCH_TRES_PER_TASK"),
}
_MEMORY_OPTIONS = ("mem", "mem_per_cpu", "mem_per_gpu")
_CPU_OPTIONS = ("cpus_per_task", "cpus_per_gpu")
_GPU_OPTIONS = ("gpus", "gpus_per_task", "gpus_per_socket", "gpus_per_node", "gres")
_GPU_IN_GRES = re.compile(r"(?:gres[:/])?gpu(?::|$)")
_MEGABYTES = {"K": 1 / 1024, "": 1, "M": 1, "G": 1024, "T": 1024**2}
_FIELD_BY_OPTION = {"job_name": "executable", "account": "group", "qos": "queue", "partition": "partition"}
_MIN_UNIX_TIME = datetime(1990, 1, 1, tzinfo=UTC).timestamp()
"""A trace that ends before this has times relative to its start."""
_RECENT_JOB_COUNT = 100


def _format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_arguments(arguments: Sequence[str]) -> tuple[SbatchOptions, list[str]]:
    """Return the options that affect the request, and all other arguments. The last of a repeated option wins."""
    parser = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS, exit_on_error=False)
    for name, (aliases, _) in _OPTIONS.items():
        parser.add_argument(_format_flag(name), *aliases)
    # These take no value, so another option may follow in the same argument, as in -Hn4.
    parser.add_argument("-H", "-O", "-Q", "-s", "-v", "-W", dest="switch", action="store_true")
    try:
        namespace, remaining = parser.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise InputError(f"{str(error).removeprefix('argument ')}.") from error
    return {name: value for name, value in vars(namespace).items() if name in _OPTIONS}, remaining


def reject_option(argument: str) -> NoReturn:
    """Raise the error for an option that is not supported."""
    flag = argument.partition("=")[0]
    raise InputError(f"{flag} is not a supported sbatch option. {suggest_choice(flag, [*map(_format_flag, _OPTIONS)])}")


def parse_environment(environment: Mapping[str, str]) -> SbatchOptions:
    """Return the options that `SBATCH_*` variables set."""
    return {name: environment[variable] for name, (_, variable) in _OPTIONS.items() if environment.get(variable)}


def parse_script(script: str) -> SbatchOptions:
    """Return the options of the `#SBATCH` lines that precede the script's first command."""
    arguments, lines = [], script.removeprefix("\ufeff").splitlines()
    if script.strip() and not any(line.startswith(("#!", "#SBATCH")) for line in lines):
        raise InputError("script is not a batch script: no line starts with #! or #SBATCH. Pass a file as a Path.")
    for line_number, line in enumerate(lines, 1):
        if line.startswith("#SBATCH"):
            try:
                arguments += shlex.split(line.removeprefix("#SBATCH"), comments=True)
            except ValueError as error:
                raise InputError(f"line {line_number} of the script: {str(error).lower()}.") from error
        elif line.strip() and not line.lstrip().startswith("#"):
            break
    options, remaining = parse_arguments(arguments)
    if {"hetjob", "packjob"} & {argument.lower() for argument in remaining}:
        raise InputError("the script is a heterogeneous job. Request advice for each component separately.")
    return options


def merge_options(*layers: SbatchOptions) -> SbatchOptions:
    """Merge `layers`. A later option overrides both an earlier value and its mutually exclusive alternatives."""
    options: SbatchOptions = {}
    for layer in map(_expand_tres_per_task, layers):
        for name in layer.keys() - _OPTIONS.keys():
            reject_option(_format_flag(name))
        for alternatives in (_MEMORY_OPTIONS, _CPU_OPTIONS):
            if len(flags := [_format_flag(name) for name in alternatives if name in layer]) > 1:
                raise InputError(f"{' and '.join(flags)} are mutually exclusive. Pass only one.")
            options = {name: value for name, value in options.items() if not (flags and name in alternatives)}
        options |= layer
    return options


def _expand_tres_per_task(options: SbatchOptions) -> SbatchOptions:
    """Replace --tres-per-task by the equivalent --cpus-per-task and --gpus-per-task."""
    entries = options.get("tres_per_task", "").replace("=", ":").split(",")
    expanded = {
        name: ",".join(entry.removeprefix(prefix) for entry in entries if entry.startswith(prefix))
        for name, prefix in (("cpus_per_task", "cpu:"), ("gpus_per_task", "gres/gpu:"))
    }
    remaining = {name: value for name, value in options.items() if name != "tres_per_task"}
    return {name: value for name, value in expanded.items() if value} | remaining


@dataclass(frozen=True)
class ResourceRequest:
    """A job's total request, in seconds, KB, CPUs and GPUs. NaN means no limit, or the partition's default."""

    options: SbatchOptions

    @property
    def seconds(self) -> float:
        text = self.options.get("time", "0")
        if text.upper() in ("UNLIMITED", "INFINITE", "-1"):
            return math.nan
        if not re.fullmatch(TIME_LIMIT_PATTERN, text):
            self._reject_value("time", "a time such as 90, 1:30:00 or 2-00:00:00")
        # Slurm rounds a limit up to whole minutes.
        return 60 * float(-(-parse_time_limit(pd.Series([text], dtype=STRING_DTYPE))[0] // 60))

    @property
    def nodes(self) -> int:
        """The minimum number of nodes that the options allow."""
        if "nodes" not in self.options:
            tasks = self._parse_count("ntasks") or 1
            return math.ceil(tasks / (self._parse_count("ntasks_per_node") or tasks))
        if not (match := re.fullmatch(r"([1-9]\d*)(k?)(?:[-,][\d,:k-]+)?", self.options["nodes"].lower())):
            self._reject_value("nodes", "a number or a range such as 2-4")
        nodes = int(match[1]) * (1024 if match[2] else 1)
        return min(nodes, self._parse_count("ntasks") or nodes)

    @property
    def sockets(self) -> int:
        return self.nodes * (self._parse_count("sockets_per_node") or 1)

    @property
    def tasks(self) -> int:
        per_gpu = self._parse_count("ntasks_per_gpu") if "gpus_per_task" not in self.options else 0
        if not (tasks := self._parse_count("ntasks") or self.nodes * self._parse_count("ntasks_per_node")):
            if "gpus" in self.options and "gpus_per_task" in self.options:
                tasks = self._count_gpus("gpus") // max(self._count_gpus("gpus_per_task"), 1)
            elif per_gpu:
                tasks = per_gpu * self.gpus
        return tasks or self.nodes

    @property
    def cpus(self) -> int:
        by_task = self.tasks * (self._parse_count("cpus_per_task") or 1)
        return max(by_task, self._parse_count("cpus_per_gpu") * self.gpus, self._parse_count("mincpus") * self.nodes)

    @property
    def gpus(self) -> int:
        if name := self._find_gpu_option():
            return self._count_gpus(name) * self._get_multiplier(name)
        per_gpu = self._parse_count("ntasks_per_gpu")
        return math.ceil(self._parse_count("ntasks") / per_gpu) if per_gpu else 0

    @property
    def kilobytes(self) -> float:
        name = self._select_option(_MEMORY_OPTIONS)
        if not (match := re.fullmatch(r"(\d+)(?:([KMGT])B?)?", self.options.get(name, "0").upper())):
            self._reject_value(name, "an integer size such as 4000M or 4G")
        return 1024.0 * math.ceil(int(match[1]) * _MEGABYTES[match[2] or ""]) * self._get_multiplier(name) or math.nan

    def format_option(self, field: str, amount: float) -> str:
        """Return the option that requests at least `amount` of `field`, in the form that the job already uses."""
        if field == "requested_time":
            hours, minutes = divmod(max(math.ceil(amount / 60), 1), 60)
            return f"--time={f'{hours // 24}-' if hours >= 24 else ''}{hours % 24:02}:{minutes:02}:00"
        if field == "requested_gpus":
            return self._format_gpu_option(amount)
        is_memory = field == "requested_memory"
        alternatives, unit, scale = (_MEMORY_OPTIONS, "M", 1024) if is_memory else (_CPU_OPTIONS, "", 1)
        name = self._select_option(alternatives)
        name = name if self._get_multiplier(name) else alternatives[0]
        return f"{_format_flag(name)}={max(math.ceil(amount / scale / self._get_multiplier(name)), 1)}{unit}"

    def _format_gpu_option(self, amount: float) -> str:
        name = self._find_gpu_option() or "gpus"
        gpu_entries, other_entries = self._split_entries(name)
        if (count := math.ceil(amount / self._get_multiplier(name))) == self._count_gpus(name):
            return f"{_format_flag(name)}={self.options[name]}" if name in self.options else ""
        gpu_type = re.sub(r"(^|:)\d+$", "", gpu_entries[0]) if gpu_entries else ""
        return f"{_format_flag(name)}={','.join([f'{gpu_type}:{count}'.lstrip(':'), *other_entries])}"

    def _select_option(self, alternatives: Sequence[str]) -> str:
        return next((name for name in alternatives if name in self.options), alternatives[0])

    def _get_multiplier(self, name: str) -> int:
        """Return the number of nodes, sockets, tasks, CPUs or GPUs to each of which option `name` applies."""
        resource = {"mem": "node", "gres": "node"}.get(name, name.partition("_per_")[2])
        return getattr(self, f"{resource}s") if resource else 1

    def _find_gpu_option(self) -> str | None:
        return next((name for name in _GPU_OPTIONS if self._split_entries(name)[0]), None)

    def _split_entries(self, name: str) -> tuple[list[str], list[str]]:
        """Split the comma-separated value of option `name` into its GPU entries and the others."""
        entries = [entry for entry in self.options.get(name, "").split(",") if entry]
        gpu_entries = [entry for entry in entries if name != "gres" or _GPU_IN_GRES.match(entry)]
        return gpu_entries, [entry for entry in entries if entry not in gpu_entries]

    def _count_gpus(self, name: str) -> int:
        counts = [entry.rpartition(":")[2] for entry in self._split_entries(name)[0]]
        if name != "gres" and not all(count.isdecimal() for count in counts):
            self._reject_value(name, "a number, or a type and a number such as a100:2")
        return sum(int(count) if count.isdecimal() else 1 for count in counts)

    def _parse_count(self, name: str) -> int:
        """Return the value of option `name`, or 0 if it is absent."""
        if name in self.options and not re.fullmatch(r"0*[1-9]\d*", self.options[name]):
            self._reject_value(name, "a positive integer")
        return int(self.options.get(name, 0))

    def _reject_value(self, name: str, expected: str) -> NoReturn:
        raise InputError(f"{_format_flag(name)}: {self.options[name]!r} is not {expected}.")


@dataclass(frozen=True)
class Advice:
    """What to request for one job. Amounts are for the whole job, in seconds, KB, CPUs or GPUs."""

    option: str
    """The advice as an option of sbatch, rounded up."""
    predicted: float
    advised: float
    reason: str
    """Empty unless the advice exceeds the request, or, without a request, was raised because of killed jobs."""
    notes: tuple[str, ...]
    """The assumptions made about the job."""


def advise_job(model: JobModel, script: str | Path, overrides: SbatchOptions) -> Advice:
    """Advise the job that `script` (its text or its path) describes, with `overrides` applied to its options."""
    text, script_name = (_read_script(script), script.name) if isinstance(script, Path) else (script, "sbatch")
    options, history = merge_options(parse_script(text), overrides), model.history
    request, notes = ResourceRequest(options), list[str]()
    submit_time = _resolve_submit_time(model, options.get("submit_time"))
    user = _resolve_user(history["user"], options.get("user") or getpass.getuser()) if model.by_user else None
    user_history = history[history["user"].isin([user])] if model.by_user else history
    if user_history.empty:
        notes.append(f"The model's history has no job of the user {user}.")
    job: dict[str, object] = {"submit_time": submit_time, "user": user, **_get_requested_amounts(request, history)}
    # A tree may have split on job_id, and the new job belongs on the side of the latest one.
    job["job_id"] = history["job_id"].iloc[-1]
    visible_fields = model.history_encoding.visible_fields
    for option, field in _FIELD_BY_OPTION.items():
        if field not in visible_fields:
            continue
        if option in options or option == "job_name":
            value = options.get(option, script_name)
            job[field] = _cast_to_column_type(history[field], value)
            if job[field] is None:
                notes.append(f"{_format_flag(option)}={value} is ignored, because {field} is numeric in the trace.")
            elif option not in options:
                notes.append(f"Assumed {_format_flag(option)}={value}, as sbatch does.")
        elif len(modes := user_history[field].tail(_RECENT_JOB_COUNT).mode()):
            # Slurm applies the user's default, which is what the trace records.
            job[field] = modes.iloc[0]
            notes.append(f"Assumed {_format_flag(option)}={job[field]}, the most frequent value in recent jobs.")
    if declared := [name.removeprefix(DECLARED_PREFIX) for name in visible_fields if name.startswith(DECLARED_PREFIX)]:
        notes.append(f"No option sets {' or '.join(declared)}, which the model treats as missing.")
    trace = _build_trace(history, user_history, job)
    [result] = model.predict_rows(trace, np.array([len(user_history)])).to_dict("records")
    option = request.format_option(TARGETS[model.history_encoding.target].request_field, result["advised"])
    return Advice(option, result["predicted"], result["advised"], result["reason"], tuple(notes))


def _read_script(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error


def _get_requested_amounts(request: ResourceRequest, history: pd.DataFrame) -> dict[str, float]:
    # A trace records either 0 or null for a job without GPUs.
    no_gpus = 0 if "requested_gpus" in history and history["requested_gpus"].eq(0).any() else np.nan
    return {
        "requested_time": request.seconds,
        "requested_cpus": request.cpus,
        "requested_gpus": request.gpus or no_gpus,
        "requested_memory": request.kilobytes,
        "requested_memory_per_cpu": request.kilobytes / request.cpus,
    }


def _cast_to_column_type(column: pd.Series, value: str) -> str | int | None:
    """Return `value` in the type of `column`, or None if the column is numeric and `value` is not an int64."""
    if not pd.api.types.is_numeric_dtype(column):
        return value
    return int(value) if value.isdecimal() and len(value) < 19 else None


def _resolve_user(users: pd.Series, name: str) -> str | int:
    if (user := _cast_to_column_type(users, name)) is None:
        raise InputError(f"the model's trace has numeric user ids, but the user is {name!r}. Pass the id with --user.")
    return user


def _resolve_submit_time(model: JobModel, value: str | None) -> float:
    """Convert --submit-time to seconds on the trace's clock. The default is now, or the end of a relative trace."""
    last_submit_time = float(model.jobs["submit_time"].iloc[-1])
    if value is None:
        end = float(np.fmax.reduce(Trace("", model.jobs, []).get_end_times(), initial=last_submit_time))
        # sacct writes local time without a time zone.
        now = int(time.time()) + (time.localtime().tm_gmtoff if model.format == "sacct" else 0)
        return max(end, now) if last_submit_time > _MIN_UNIX_TIME else end
    is_seconds, origin = value.replace(".", "", 1).isdecimal(), model.start_time or 0
    try:
        seconds = float(value) if is_seconds else pd.Timestamp.fromisoformat(value).timestamp() - origin
    except ValueError as error:
        raise InputError(f"--submit-time: {value!r} is not seconds, or a time such as 2026-03-01T14:00:00.") from error
    if seconds < last_submit_time:
        raise InputError(
            f"--submit-time: {value} is before the model's trace ends, at {last_submit_time:.0f}. "
            "Pass a time on that trace's clock."
        )
    return seconds


def _build_trace(history: pd.DataFrame, user_history: pd.DataFrame, job: dict[str, object]) -> Trace:
    """Return `user_history`, which is a subset of `history`, followed by `job`."""
    values = {name: pd.Series([value], dtype=history[name].dtype) for name, value in job.items() if name in history}
    row = history[:0].reindex([0]).assign(**values)
    jobs = pd.concat([user_history, row], ignore_index=True)
    jobs[POSITION] = np.append(user_history.index, len(history))
    request_fields = {target.request_field for target in TARGETS.values() if target.is_allocation} & set(history)
    masks = {field: np.append(history[field].notna(), row[field].notna()) for field in request_fields}
    first_requests = {field: int(mask.argmax()) for field, mask in masks.items() if mask.any()}
    return Trace("", jobs, [], first_requests=first_requests)
