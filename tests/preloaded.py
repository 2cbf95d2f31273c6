"""Imported by the tests' fork server, so that commands and workers do not each import these modules."""

import gc
import pkgutil
from importlib import import_module

import numpy as np

import confssl
from confssl.models.ensemble.extra_trees import ExtraTrees

LIBRARIES = [
    "dask.__main__",
    "dask.dataframe",
    "dask_ml.wrappers",
    "distributed.cli.dask_scheduler",
    "distributed.cli.dask_worker",
    "distributed.dashboard.scheduler",
    "distributed.dashboard.worker",
    "lightgbm",
    "pyarrow.parquet",
    "scipy.stats",
    "sklearn.ensemble",
]
PACKAGE_MODULES = [module.name for module in pkgutil.walk_packages(confssl.__path__, "confssl.")]

for name in LIBRARIES + PACKAGE_MODULES:
    if "optuna" not in name and name != "confssl.__main__":
        import_module(name)
# Numba compiles, or loads its machine code, at the first call.
ExtraTrees(1).fit(np.eye(2), np.arange(2.0)).predict(np.eye(2))
# Otherwise a collection in a forked process would copy every page that it shares with this one.
gc.freeze()
