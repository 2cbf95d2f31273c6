"""Estimators with injected faults, which matrices name by import path."""

import multiprocessing
import os
import time
from pathlib import Path

import numpy as np
from distributed import secede
from sklearn.linear_model import Ridge


class Raising(Ridge):
    def fit(self, X, y):
        raise ZeroDivisionError("planted")


class Exiting(Ridge):
    def fit(self, X, y):
        raise SystemExit(3)


class Crashing(Ridge):
    def fit(self, X, y):
        os._exit(1)


class Hanging(Ridge):
    def fit(self, X, y):
        time.sleep(3600)


class MemoryExhausting(Ridge):
    def fit(self, X, y):
        arrays = []
        while len(arrays) < 80:
            arrays.append(np.ones(6_000_000))
            time.sleep(0.02)
        raise AssertionError("the memory limit was not enforced")


class MemoryLeaking(Ridge):
    """Allocates 0.4 GB, and never frees it."""

    leaked = []  # noqa: RUF012

    def fit(self, X, y):
        self.leaked[:] = self.leaked or [np.ones(50_000_000)]
        time.sleep(0.5)
        return super().fit(X, y)


class Forking(Ridge):
    def fit(self, X, y):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return super().fit(X, pool.apply(np.array, [y]))


class Gated(Ridge):
    """Waits, or with `fail` raises, until the file `gate` exists. It writes its process id beside that file."""

    def __init__(self, gate="", fail=False):
        super().__init__()
        self.gate, self.fail = gate, fail

    def fit(self, X, y):
        Path(f"{self.gate}.{os.getpid()}.pid").touch()
        if not self.fail and not Path(self.gate).exists():
            # Otherwise the steps that Dask has queued on this worker would wait for the gate too.
            secede()
        while not Path(self.gate).exists():
            if self.fail:
                raise OSError("the gate is shut")
            time.sleep(0.05)
        self.coef_, self.intercept_ = np.zeros(X.shape[1]), np.mean(y)
        return self
