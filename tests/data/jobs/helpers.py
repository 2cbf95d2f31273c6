from dataclasses import replace

import dask

from confssl.config.dataset import DatasetConfig
from confssl.core.steps import DataStep
from confssl.data.jobs.fields import SWF_FIELD_SOURCES
from confssl.data.jobs.trace import create_trace
from confssl.data.task_graph import compute_steps
from confssl.studies.demand.tasks import SharedSplit
from tests.data.jobs.job_logs import scan_swf


def load_trace(path, **options):
    partitions = dask.compute(*scan_swf(path, **options).to_delayed(), scheduler="synchronous")
    return create_trace("jobs", partitions, SWF_FIELD_SOURCES)


def make_shared_split(trace, spec, repeat=0, metrics=()):
    data = DataStep("read", "jobs", lambda: trace, dataset_config=DatasetConfig(path=""))
    return SharedSplit(spec, data, 0, metrics, repeat)


def split_jobs(trace, spec, repeat=0):
    """Return the `ShardSplit` of a trace that is one shard, with the notes of the whole split."""
    shared = make_shared_split(trace, spec, repeat)
    summary, split = compute_steps(shared.summary, *shared.each("split", lambda _, split: split))
    return replace(split.value, notes=summary.notes)
