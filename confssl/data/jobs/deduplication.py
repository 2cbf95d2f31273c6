"""Groups the lines of each job with Dask's shuffle, and marks the jobs that are duplicated across files."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from math import ceil

import numpy as np
import pandas as pd
lazy import dask.dataframe as dd

from confssl.data.io.text import estimate_text_size
from confssl.data.jobs.fields import DUPLICATE, FILE, LINE, SKIPPED

_KEY = "_key"
_PARTITION_STRIDE = 1 << 32
"""`LINE` counts from this multiple of the index of the line's original partition."""
_IDENTITY_FIELDS = ["job_id", "submit_time", "user"]
_REQUEST_FIELDS = ["group", "executable", "queue", "requested_cpus", "requested_time", "requested_memory"]
_OUTCOME_FIELDS = ["wait_time", "run_time"]

type Transform = Callable[[pd.DataFrame], pd.DataFrame]
type KeyFunction = Callable[[pd.DataFrame], pd.Series]


def coalesce_partitions(lines: dd.DataFrame, urls: Iterable[str], blocksize: int) -> dd.DataFrame:
    """Merge the partitions of small files, because a shuffle's task count grows faster than its partition count."""
    largest_size = max(1, *map(estimate_text_size, urls))
    partition_count = ceil(lines.npartitions / max(blocksize // largest_size, 1))
    return lines.repartition(npartitions=partition_count) if partition_count < lines.npartitions else lines


def transform_by_job(lines: dd.DataFrame, get_key: KeyFunction, transform: Transform) -> dd.DataFrame:
    """Shuffle `lines` so that equal keys share a partition, and apply `transform` to each partition.

    `transform` receives the lines in file order and must return one row per line. A line with a NaN key may go to
    any partition. The result has `LINE`.
    """
    meta = _add_key(dd.utils.make_meta(lines), get_key)
    keyed = lines.map_partitions(_add_key, get_key, meta=meta, clear_divisions=True)
    # Unlike the peer-to-peer shuffle, the task shuffle recomputes only the lost partitions after a worker dies.
    shuffled = keyed.shuffle(_KEY, ignore_index=True, shuffle_method="tasks")
    return shuffled.map_partitions(_transform_in_order, transform, meta=_transform_in_order(meta, transform))


def _add_key(
    lines: pd.DataFrame, get_key: KeyFunction, partition_info: Mapping[str, int] | None = None
) -> pd.DataFrame:
    line_indices = (partition_info["number"] * _PARTITION_STRIDE if partition_info else 0) + np.arange(len(lines))
    keys = get_key(lines).to_numpy(float, na_value=np.nan)
    return lines.assign(**{LINE: line_indices, _KEY: np.where(np.isnan(keys), line_indices, keys)})


def _transform_in_order(lines: pd.DataFrame, transform: Transform) -> pd.DataFrame:
    lines = lines.sort_values(LINE, ignore_index=True)
    return transform(lines.drop(columns=[_KEY, LINE])).assign(**{LINE: lines[LINE]})


def select_jobs(lines: dd.DataFrame) -> dd.DataFrame:
    """Return the rows of a scan that are jobs, in file order."""
    jobs = lines.map_partitions(_drop_skipped, meta=_drop_skipped(dd.utils.make_meta(lines)))
    if LINE in jobs.columns:
        divisions = [index * _PARTITION_STRIDE for index in range(jobs.npartitions + 1)]
        jobs = jobs.set_index(LINE, divisions=divisions, shuffle_method="tasks").reset_index(drop=True)
    return jobs


def _drop_skipped(lines: pd.DataFrame) -> pd.DataFrame:
    return lines[lines[SKIPPED].isna()].drop(columns=SKIPPED)


def concatenate_files(scans: Sequence[dd.DataFrame], urls: Iterable[str], blocksize: int) -> dd.DataFrame:
    """Concatenate the scans of the files at `urls` into one trace, in which duplicate jobs are skipped."""
    if len(scans) == 1:
        return scans[0]
    lines = dd.concat([scan.assign(**{FILE: index}) for index, scan in enumerate(scans)])
    return transform_by_job(coalesce_partitions(lines, urls, blocksize), _get_submit_time, mark_duplicates)


def _get_submit_time(lines: pd.DataFrame) -> pd.Series:
    return pd.to_numeric(lines.reindex(columns=["submit_time"])["submit_time"], errors="coerce")


def mark_duplicates(lines: pd.DataFrame) -> pd.DataFrame:
    """Keep the most advanced record of each job, at the row where the job first occurs, and skip its duplicates.

    The later file wins a tie. Repeated lines within one file are not duplicates. Jobs without an id are equal if
    their requests are and, where both have ended, their wait and run times too.
    """
    jobs = lines.reindex(columns=[*_IDENTITY_FIELDS, *_REQUEST_FIELDS, *_OUTCOME_FIELDS, "status", SKIPPED, FILE])
    jobs = jobs[jobs[SKIPPED].isna()]
    jobs = jobs[jobs.groupby("submit_time")[FILE].transform("nunique") > 1]
    # The tasks of an array may share an id, which then does not identify them.
    is_repeated = jobs.duplicated([*_IDENTITY_FIELDS, FILE], keep=False)
    lacks_id = jobs["job_id"].isna() | is_repeated.groupby(_label_groups(jobs[_IDENTITY_FIELDS])).transform("any")
    submission = _label_groups(jobs[_IDENTITY_FIELDS], jobs[_REQUEST_FIELDS].where(lacks_id, axis=0))
    execution = _label_groups(submission.to_frame(), jobs[_OUTCOME_FIELDS].where(lacks_id, axis=0))
    best_file = _select_best_file(jobs, execution, lacks_id)
    best_file = best_file.where(jobs["run_time"].notna(), _select_best_file(jobs, submission, lacks_id))
    is_duplicate = jobs[FILE] != best_file

    skipped = lines[SKIPPED] if SKIPPED in lines else pd.Series(None, lines.index, object)
    skipped = skipped.astype(pd.StringDtype("pyarrow")).mask(lines.index.isin(jobs.index[is_duplicate]), DUPLICATE)
    rows, order = jobs.index.to_series(), np.arange(len(lines))
    kept_rows = rows[~is_duplicate].groupby(execution[~is_duplicate]).min()
    first_rows = rows.groupby(execution).min()[kept_rows.index]
    order[first_rows], order[kept_rows] = kept_rows, first_rows
    return lines.assign(**{SKIPPED: skipped}).drop(columns=FILE).take(order).reset_index(drop=True)


def _label_groups(*keys: pd.DataFrame) -> pd.Series:
    """Return one integer per distinct row of `keys`, treating nulls as equal."""
    columns = pd.concat(keys, axis=1, ignore_index=True)
    return columns.groupby(list(columns), dropna=False, sort=False, observed=True).ngroup()


def _select_best_file(jobs: pd.DataFrame, group: pd.Series, lacks_id: pd.Series) -> pd.Series:
    """Return, for each row, the file with the most advanced record in its `group`."""
    has_ended = jobs["status"].notna() & jobs["run_time"].notna()
    sort_keys = {
        "has_ended": has_ended,
        "has_status": jobs["status"].notna(),
        "partial_run_time": jobs["run_time"].mask(has_ended),
        "has_started": jobs["wait_time"].notna(),
        "group_size": group.groupby([group, jobs[FILE]]).transform("size").where(lacks_id),
        FILE: jobs[FILE],
    }
    ranked = pd.DataFrame(sort_keys).sort_values(list(sort_keys), na_position="first")
    return ranked[FILE].groupby(group).transform("last").reindex(jobs.index)
