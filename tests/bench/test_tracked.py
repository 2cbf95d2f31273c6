from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from bench.tracked.common import find_dataset
from confssl.config.built_in import load_built_in_datasets

pytest.importorskip("asv")
from asv._stats import is_different
from asv_runner.benchmarks.time import TimeBenchmark
from asv_runner.statistics import compute_stats

DIRECTORY = Path(__file__).parents[2] / "bench/tracked"
MODULES = [import_module(f"bench.tracked.{path.stem}") for path in sorted(DIRECTORY.glob("[!_]*.py"))]
TIMED = {
    f"{benchmark_class.__name__}.{name}": (getattr(benchmark_class, name), benchmark_class, module)
    for module in MODULES
    for benchmark_class in vars(module).values()
    if isinstance(benchmark_class, type) and benchmark_class.__module__ == module.__name__
    for name in dir(benchmark_class)
    if TimeBenchmark.name_regex.match(name)
}


def count_min_samples(sources):
    """Return the number of samples that asv takes even of a slow benchmark."""
    benchmark = TimeBenchmark("timed", sources[0], sources)
    repeat = benchmark.repeat
    return benchmark.rounds * (repeat[0] if isinstance(repeat, tuple) else repeat or 1)


def is_slowdown_detected(samples):
    before = list(np.linspace(1, 1.05, samples))
    after = [1.5 * seconds for seconds in before]
    before[-1] = 2.0  # An outlier, from background load.
    return is_different(before, after, compute_stats(before, 1)[1], compute_stats(after, 1)[1])


@pytest.mark.parametrize("name", TIMED)
def test_each_benchmark_has_enough_samples_to_detect_slowdown(name):
    assert is_slowdown_detected(count_min_samples(TIMED[name]))


def test_six_samples_cannot_detect_slowdown():
    assert TIMED
    assert not is_slowdown_detected(6)


@pytest.mark.parametrize("name", ["bitbrains", "ricc"])
def test_benchmarks_find_the_file_that_fetch_saves(name, tmp_path, monkeypatch):
    monkeypatch.setenv("CONFSSL_DATA", str(tmp_path))
    with pytest.raises(NotImplementedError):
        find_dataset(name)
    (file := tmp_path / load_built_in_datasets()[name].path).touch()
    assert find_dataset(name) == str(file)
