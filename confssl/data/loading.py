"""Loading of a data set with the reader for its format, as steps of a run or in this process."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

lazy import dask
lazy import dask.dataframe as dd

from confssl.config.dataset import DatasetConfig
from confssl.config.user_code import compute_code_fingerprint, get_code_versions
from confssl.core.cells import compute_digest
from confssl.core.files import get_cache_directory
from confssl.core.protocols import BLOCKSIZE
from confssl.core.steps import DataStep, Step
from confssl.core.trace import Trace
from confssl.data.io.cache import CACHE_SUBDIRECTORY, ParseCache, Snapshot
from confssl.data.io.filesystem import list_files, split_urls
from confssl.data.jobs.deduplication import concatenate_files
from confssl.data.jobs.trace import build_trace_step, load_trace
from confssl.data.simulated_gateway import simulate_gateway
from confssl.data.simulated_jobs import simulate_jobs
from confssl.data.sources import Source, expand_files, get_reader
from confssl.data.tables.measurements import (
    Measurements,
    Selection,
    TableReader,
    get_column_types,
    load_measurements,
    merge_selections,
    require_disjoint,
    select_rows,
)
from confssl.data.tables.reader import Block, PartitionedTable, split_table
from confssl.data.tables.type_inference import Conversions


def scan_dataset(
    url: str, config: DatasetConfig, blocksize: int = BLOCKSIZE, label: str = "read", cache: ParseCache | None = None
) -> dd.DataFrame:
    """Return the reader's dataframe. Several files of jobs are one trace, whatever their format."""
    reader = get_reader(config)
    url = expand_files(reader, url)
    if reader.joins_files or len(split_urls(url)) == 1:
        return reader(blocksize, label, cache).scan(url, config)
    files = list_files(url)
    frames = [reader(blocksize, label, cache and cache.for_file(file)).scan(file, config) for file in files]
    return concatenate_files(frames, files, blocksize)


def build_data_step(source: Source, blocksize: int, cached: bool = True) -> DataStep:
    """Return the step whose result is the data set: a `Trace` of jobs, or `Measurements`."""
    step = _build_read_step(source, blocksize, cached)
    related_steps = []
    for other in source.related:
        related_step = _build_read_step(other, blocksize, cached)
        if source.shares_target_with(other):
            check, needs = partial(require_disjoint, source.describe_related(other)), (step, related_step)
            related_step = DataStep("check_related", other.name, check, needs, dataset_config=other.dataset_config)
        related_steps.append(related_step)
    return replace(step, related=tuple(related_steps)) if related_steps else step


def load_dataset(name: str, url: str, config: DatasetConfig) -> Trace | Measurements:
    """Read a data set in this process."""
    if (reader := get_reader(config)) is TableReader:
        return load_measurements(url, config)
    partitions = scan_dataset(url, config).to_delayed()
    if reader.kind == "jobs":
        # One call, because the partitions may share a shuffle.
        return load_trace(name, config.keep, dask.compute(*partitions, scheduler="synchronous"), reader.sources(config))
    frames = (partition.compute(scheduler="synchronous") for partition in partitions)
    return merge_selections(url, config, *(select_rows(url, config, frame) for frame in frames))


def load_simulated(name: str, config: DatasetConfig) -> Trace | Measurements:
    """Simulate a data set, and read it through a temporary file and the real reader."""
    with TemporaryDirectory() as directory:
        path, is_trace = Path(directory, *config.paths), get_reader(config).kind == "jobs"
        path.write_text(simulate_jobs() if is_trace else simulate_gateway().to_csv(index=False))
        return load_dataset(name, str(path), config)


def _build_read_step(source: Source, blocksize: int, cached: bool) -> DataStep:
    name, config, url, reader = source.name, source.dataset_config, source.url, get_reader(source.dataset_config)
    if not source.snapshot:
        # It runs on a worker, which may not share the client's disk.
        return DataStep("simulate", name, partial(load_simulated, name, config), dataset_config=config)
    snapshot = source.snapshot.drop_files()
    if reader is TableReader:
        return build_table_step(name, config, snapshot, blocksize)
    reader_keys = config.model_dump(include={"format", *reader.keys})
    settings = compute_digest(reader_keys, get_code_versions(), compute_code_fingerprint([source.reader_path]))
    cache = ParseCache(get_cache_directory() / CACHE_SUBDIRECTORY, source.snapshot, settings) if cached else None
    frame = snapshot.call_guarded(scan_dataset, url, config, blocksize, "read_" + re.sub(r"\W", "_", name), cache)
    if reader.kind == "jobs":
        return build_trace_step(name, config, frame, reader.sources(config), snapshot.call_guarded)
    partitions = frame.to_delayed(optimize_graph=False)
    selections = tuple(Step(f"reduce_{name}", name, partial(select_rows, url, config), (part,)) for part in partitions)
    merge = partial(snapshot.call_guarded, merge_selections, url, config)
    return DataStep("clean", name, merge, selections, dataset_config=config)


def build_table_step(name: str, config: DatasetConfig, snapshot: Snapshot, blocksize: int) -> DataStep:
    """Return the step whose result is a table's `Measurements`. A large table is reduced where its blocks are read."""
    url, guard = snapshot.url, snapshot.call_guarded
    table = guard(split_table, url, config.target, config.decimal, get_column_types(config), blocksize, config.encoding)
    if table is None:
        return DataStep("read_table", name, partial(guard, load_measurements, url, config), dataset_config=config)
    profiles = tuple(Step("profile_table", name, partial(guard, table.profile_block, block)) for block in table.blocks)
    conversions = Step("infer_types", name, partial(guard, table.infer_conversions), profiles)
    select = partial(guard, _select_block_rows, config, table)
    selections = tuple(Step("read_table", name, partial(select, block), (conversions,)) for block in table.blocks)
    return DataStep("clean", name, partial(merge_selections, url, config), selections, dataset_config=config)


def _select_block_rows(
    config: DatasetConfig, table: PartitionedTable, block: Block, conversions: Conversions
) -> Selection:
    return select_rows(table.url, config, table.read_block(block, conversions))
