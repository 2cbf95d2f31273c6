"""The real configuration tables, and the training samples that a run draws from them."""

from collections.abc import Iterator
from pathlib import Path

from confssl.config.loader import load_matrix
from confssl.data.loading import load_dataset
from confssl.data.sources import Source
from confssl.data.tables.sampling import TrainingSample, draw_training_sample
from confssl.studies.planning import plan_run

DATASETS = {
    "hsmgp": {"path": "configs/hsmgp_AllNumeric.csv", "target": "performance"},
    "Dune": {"path": "configs/Dune_AllNumeric.csv", "target": "performance"},
    "x264": {"path": "configs/x264_AllNumeric.csv", "target": "PERF"},
    "Lrzip": {"path": "configs/Lrzip.csv", "target": "<$performance"},
    "SS-I": {"path": "configs/SS-I.csv", "target": "Throughput+", "drop": ["Latency-"]},
    "sort": {"path": "configs/sort.tsv", "target": "gross_runtime"},
    "grep": {"path": "configs/grep.tsv", "target": "gross_runtime"},
    "machine": {"path": "configs/machine.data", "target": "prp", "drop": ["erp", "vendor_name", "model_name"]},
}
CLASSIFICATION_TABLES = ["SS-I", "sort", "grep", "hsmgp", "Dune", "Lrzip"]


def build_matrix(names: list[str], **study: object) -> dict:
    return {"datasets": DATASETS, "ssl": {"datasets": names, **study}}


def find_tables(data: Path, matrix: str | dict) -> dict[str, Source]:
    sources = plan_run(load_matrix(matrix, data), data).sources
    return {name: source for name, source in sources.items() if source.dataset_config.format == "table"}


def draw_from_source(source: Source, labelled: float, repeats: int) -> Iterator[tuple[TrainingSample, int]]:
    """Yield each repeat's training sample and seed."""
    measurements = load_dataset(source.name, source.url, source.dataset_config)
    for seed in map(source.get_seed, range(repeats)):
        yield draw_training_sample(source.name, measurements, labelled, seed), seed


def draw_samples(data: Path, name: str, labelled: float, repeats: int) -> Iterator[tuple[TrainingSample, int]]:
    return draw_from_source(find_tables(data, build_matrix([name]))[name], labelled, repeats)
