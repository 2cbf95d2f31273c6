"""Dask-parallel benchmarks for semi-supervised performance prediction and job demand prediction."""

from confssl.core import __version__ as __version__

# The imports are lazy because Dask and scikit-learn take seconds to load.
lazy from confssl.api import run
lazy from confssl.config.schema import StudySpec
lazy from confssl.core.cells import Cell, Outcome, Predictions
lazy from confssl.core.errors import InputError, RunError
lazy from confssl.core.metrics import Metric, scored
lazy from confssl.core.protocols import Model, Reader
lazy from confssl.data.io.fetch import fetch
lazy from confssl.data.jobs.job_table import read_jobs
lazy from confssl.data.jobs.sacct.reader import read_sacct
lazy from confssl.data.jobs.swf import read_swf
lazy from confssl.data.series.bitbrains import read_bitbrains
lazy from confssl.data.series.supercloud import read_supercloud
lazy from confssl.data.tables.reader import read_table
lazy from confssl.inference.config_template import init
lazy from confssl.inference.fit import augment, fit
lazy from confssl.inference.serialization import load_model, save_model
lazy from confssl.inference.suggest import suggest
lazy from confssl.models.adaboost import AdaBoost
lazy from confssl.models.bagging import Bagging
lazy from confssl.models.baseline import Baseline
lazy from confssl.models.chi import HealthIndex
lazy from confssl.models.co_training import CoTraining
lazy from confssl.models.guided import GuidedRegressor
lazy from confssl.models.jobs.tree import PrunedTreeRegressor
lazy from confssl.models.pseudo_labels.labeller import PseudoLabeller
lazy from confssl.models.self_training import SelfTraining
lazy from confssl.models.supervised import Supervised
lazy from confssl.models.tuner import Tuner
lazy from confssl.studies.base import Study

__all__ = [
    "AdaBoost",
    "Bagging",
    "Baseline",
    "Cell",
    "CoTraining",
    "GuidedRegressor",
    "HealthIndex",
    "InputError",
    "Metric",
    "Model",
    "Outcome",
    "Predictions",
    "PrunedTreeRegressor",
    "PseudoLabeller",
    "Reader",
    "RunError",
    "SelfTraining",
    "Study",
    "StudySpec",
    "Supervised",
    "Tuner",
    "augment",
    "fetch",
    "fit",
    "init",
    "load_model",
    "read_bitbrains",
    "read_jobs",
    "read_sacct",
    "read_supercloud",
    "read_swf",
    "read_table",
    "run",
    "save_model",
    "scored",
    "suggest",
]
