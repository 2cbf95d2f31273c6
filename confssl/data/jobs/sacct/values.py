"""Parses Slurm's job states, durations, sizes and timestamps. A missing or invalid amount becomes NaN."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

STRING_DTYPE = "string[pyarrow]"
SLURM_MISSING_VALUES = ("unknown", "none", "unlimited", "partition_limit", "invalid", "infinite", "")
DURATION_PATTERN = r"(?:(?P<days>\d+)-)?(?:(?P<hours>\d+):)??(?P<minutes>\d+):(?P<seconds>\d+(?:\.\d+)?)"
TIME_LIMIT_PATTERN = r"(?:(?P<days>\d+)-)?(?P<first>\d+)(?::(?P<second>\d+)(?::(?P<third>\d+))?(?:\.\d+)?)?"
TIMESTAMP_PATTERN = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d|\d{9,}"
_SIZE = r"(?P<amount>\d+(?:\.\d+)?)(?P<unit>[KMGTP]?)"
_SIZE_FIELD = rf"^\s*{_SIZE}(?:I?B)?[CN?]?(?:-\d+K?)?\s*$"
"""ReqMem may end in c, n or ?, and a node count may be a range."""
_SIZE_UNITS = pa.array(list("KMGTP"))
BYTES, MEGABYTES = -1, 1
"""Units of a size without a suffix, as powers of 1024 KB."""
_PER_CPU_FLAG = 2**31
"""Old versions of Slurm add this to the megabytes of a ReqMem that is per CPU."""

TERMINAL_STATES = ("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "OUT_OF_MEMORY", "DEADLINE")
FINISHED_STATES = (*TERMINAL_STATES, "PREEMPTED", "NODE_FAIL", "BOOT_FAIL")
"""The last three end the job unless it is then requeued."""
WAITING_STATES = (
    *("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "SPECIAL_EXIT", "RESV_DEL_HOLD"),
    *("EXPEDITING", "LAUNCH_FAILED", "RECONFIG_FAIL"),
)
ACTIVE_STATES = (
    *("RUNNING", "SUSPENDED", "STOPPED", "CONFIGURING", "POWER_UP_NODE", "SIGNALING", "UPDATE_DB"),
    *("COMPLETING", "STAGE_OUT"),
)
STATES = (*FINISHED_STATES, *WAITING_STATES, *ACTIVE_STATES, "RESIZING", "REVOKED")
"""A state code is an index into this tuple, or -1 for no state."""
_STATE_ABBREVIATIONS = {
    **{"BF": "BOOT_FAIL", "CA": "CANCELLED", "CD": "COMPLETED", "CF": "CONFIGURING", "CG": "COMPLETING"},
    **{"DL": "DEADLINE", "F": "FAILED", "NF": "NODE_FAIL", "OOM": "OUT_OF_MEMORY", "PD": "PENDING"},
    **{"PR": "PREEMPTED", "R": "RUNNING", "RD": "RESV_DEL_HOLD", "RF": "REQUEUE_FED", "RH": "REQUEUE_HOLD"},
    **{"RQ": "REQUEUED", "RS": "RESIZING", "RV": "REVOKED", "S": "SUSPENDED", "SE": "SPECIAL_EXIT"},
    **{"SI": "SIGNALING", "SO": "STAGE_OUT", "ST": "STOPPED", "TO": "TIMEOUT"},
}


def match_states(label: str) -> list[str]:
    """Return the states that `label` can mean. sacct may append "by UID", and ends a truncated value with +."""
    word = re.split("[ +]", label.upper())[0]
    if word in STATES:
        return [word]
    if label.endswith("+"):
        return [state for state in STATES if state.startswith(word)]
    return [_STATE_ABBREVIATIONS[word]] if word in _STATE_ABBREVIATIONS else []


def has_state(codes: np.ndarray | pd.Series, *states: str) -> np.ndarray:
    return np.isin(codes, [STATES.index(state) for state in states])


def to_state_names(codes: np.ndarray) -> pd.api.extensions.ExtensionArray:
    return pd.array(STATES, dtype=STRING_DTYPE).take(codes, allow_fill=True)


def to_swf_statuses(codes: np.ndarray) -> np.ndarray:
    """Return the SWF status of each state code, or NaN for a job that has not ended."""
    statuses = dict.fromkeys(FINISHED_STATES, 0) | {"COMPLETED": 1, "CANCELLED": 5}
    return np.array([*(statuses.get(state, np.nan) for state in STATES), np.nan])[codes]


def fill_nan(values: np.ndarray, fallback: np.ndarray | float) -> np.ndarray:
    return np.where(np.isnan(values), fallback, values)


def mask_nonpositive(values: np.ndarray) -> np.ndarray:
    return np.where(values > 0, values, np.nan)


def _extract_numbers(text: pd.Series, pattern: str) -> dict[str, np.ndarray]:
    """Match `pattern` against each distinct value, in upper case. Return each named group, with NaN if it is empty.

    The group `unit` is returned as a power of 1024 KB.
    """
    codes, unique = pd.factorize(text)
    matches, numbers = pc.extract_regex(pc.ascii_upper(pa.array(unique.array, pa.string())), pattern), {}
    for name, group in zip(matches.type.names, matches.flatten(), strict=True):
        present = pc.index_in(group, _SIZE_UNITS) if name == "unit" else pc.if_else(pc.equal(group, ""), None, group)
        numbers[name] = np.append(_to_floats(present), np.nan)[codes]
    return numbers


def _to_floats(values: pa.Array) -> np.ndarray:
    return np.asarray(values.cast(pa.float64()))


def parse_kilobytes(text: pd.Series, default_unit: int, resource: str | None = None) -> np.ndarray:
    """Parse a size, or the size of `resource` in a list of trackable resources (TRES) such as cpu=2,mem=4G."""
    size = _extract_numbers(text, f"(?:^|,){resource.upper()}={_SIZE}" if resource else _SIZE_FIELD)
    return np.ldexp(size["amount"], 10 * fill_nan(size["unit"], default_unit).astype(int))


def parse_count(text: pd.Series, resource: str | None = None) -> np.ndarray:
    """Parse a count, or the count of `resource` in a TRES list. Slurm abbreviates large counts, as in 2K."""
    return (parse_kilobytes(text, BYTES, resource) * 1024).round()


def parse_gpu_count(text: pd.Series) -> np.ndarray:
    """Parse the GPUs of a TRES list. Typed counts, as in gres/gpu:a100=2, are included in the gres/gpu total."""
    total = parse_count(text, "gres/gpu")
    entries = text[np.isnan(total) & text.str.contains("gres/gpu:", case=False, na=False)].str.split(",").explode()
    typed = pd.Series(parse_count(entries, "gres/gpu:[^=]*"), entries.index).groupby(level=0).sum()
    is_list = text.str.contains("=", regex=False, na=False)
    return np.where(is_list, fill_nan(total, typed.reindex(text.index, fill_value=0).to_numpy()), np.nan)


def parse_requested_memory(text: pd.Series, cpus: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Parse ReqMem into KB for the whole job. It is per CPU or per node before Slurm 21.08, and 0 if unknown."""
    amount, suffix = parse_kilobytes(text, MEGABYTES), text.str[-1].str.lower()
    is_flagged = amount // 1024 // _PER_CPU_FLAG == 1
    amount = amount - is_flagged * _PER_CPU_FLAG * 1024.0
    is_per_cpu, is_per_node = is_flagged | suffix.isin(["c"]).to_numpy(), suffix.isin(["n"]).to_numpy()
    return mask_nonpositive(amount) * np.select([is_per_cpu, is_per_node], [cpus, nodes], 1)


def parse_duration(text: pd.Series, resource: str | None = None) -> np.ndarray:
    """Parse [D-][HH:]MM:SS[.fff] into seconds, either alone or as the value of `resource` in a TRES list."""
    pattern = f"(?:^|,){resource.upper()}={DURATION_PATTERN}(?:,|$)" if resource else f"^{DURATION_PATTERN}$"
    days, hours, minutes, seconds = _extract_numbers(text, pattern).values()
    return 86400 * fill_nan(days, 0) + 3600 * fill_nan(hours, 0) + 60 * minutes + seconds


def parse_time_limit(text: pd.Series) -> np.ndarray:
    """Parse sbatch's M, M:S, H:M:S, D-H, D-H:M or D-H:M:S into seconds. 0 means no limit."""
    days, first, second, third = _extract_numbers(text, f"^{TIME_LIMIT_PATTERN}$").values()
    unit = np.where(np.isnan(days) & np.isnan(third), 1, 60)
    return mask_nonpositive(86400 * fill_nan(days, 0) + unit * (60 * first + fill_nan(second, 0)) + fill_nan(third, 0))


def parse_timestamps(text: pd.Series) -> np.ndarray:
    """Parse ISO timestamps or Unix times into seconds since 1970 on the export's clock, which has no time zone."""
    cells = pa.array(text)
    unix_times = pc.if_else(pc.ascii_is_decimal(cells), cells, None)
    dates = pc.if_else(pc.match_substring(cells, ":"), cells, None)
    try:
        timestamps = dates.cast(pa.timestamp("s"))
    except pa.ArrowInvalid:
        # pandas is slower, but converts an impossible date to null.
        timestamps = pa.array(pd.to_datetime(dates.to_pandas(), format="ISO8601", errors="coerce").dt.as_unit("s"))
    return fill_nan(_to_floats(timestamps.cast(pa.int64())), _to_floats(unix_times))
