"""Time reading rnd.zip into the per-VM table, against dd.read_csv on the same archive and workers."""

import os
from tempfile import TemporaryDirectory

import dask.dataframe as dd
import numpy as np

from bench.peers.common import parse_options
from confssl.config.loader import load_matrix
from confssl.core.steps import time_call
from confssl.data.loading import build_data_step
from confssl.data.sources import find_sources
from confssl.data.task_graph import to_delayed
from confssl.runner.cluster import ClusterOptions, open_client, start_fork_server


def main() -> None:
    data_directory = parse_options(__doc__).data
    matrix = load_matrix("paper", data_directory, ["bitbrains"])
    source = find_sources(matrix, data_directory)[0]["bitbrains"]
    start_fork_server(["confssl.data.loading", "dask.dataframe"])

    def read_with_dask() -> np.ndarray:
        pattern = f"zip://rnd/2013-7/*.csv::{source.url}"
        samples = dd.read_csv(pattern, sep=";", include_path_column=True, assume_missing=True)
        means = samples[samples["\tCPU cores"] > 0].groupby("path", observed=True).mean().compute()
        return means["\tCPU usage [%]"].to_numpy()

    def read_with_confssl() -> np.ndarray:
        [measurements] = to_delayed(build_data_step(source, matrix.settings.blocksize))
        return measurements.compute().target

    with TemporaryDirectory() as os.environ["CONFSSL_CACHE"], open_client(ClusterOptions(workers=2, dashboard="0")):
        peer, cold, cached = time_call(read_with_dask), time_call(read_with_confssl), time_call(read_with_confssl)
    np.testing.assert_allclose(np.sort(cold.value), np.sort(peer.value))
    print(f"dd.read_csv {peer.seconds:.2f} s; confssl {cold.seconds:.2f} s, and {cached.seconds:.2f} s from the cache")


if __name__ == "__main__":
    main()
