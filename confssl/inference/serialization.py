"""Saves a model as a zip archive of JSON, NumPy and Parquet files.

Loading unpickles nothing, and instantiates only the dataclasses listed in `RECORDS`.
"""

import json
import zipfile
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from confssl.config.user_code import import_object
from confssl.core.errors import InputError
from confssl.core.files import atomic_write
from confssl.data.io.filesystem import PathLike, is_directory, open_file, path_exists, resolve_url
from confssl.inference.migrations import migrate_record
lazy from confssl.inference.job_model import JobModel
lazy from confssl.inference.table_model import TableModel

FORMAT_VERSION = 3
RECORDS = {
    "TableModel": "confssl.inference.table_model.TableModel",
    "Scale": "confssl.models.preprocessing.encoding.Scale",
    "Encoding": "confssl.models.preprocessing.encoding.Encoding",
    "VariableEncoder": "confssl.models.preprocessing.encoding.VariableEncoder",
    "Forecast": "confssl.models.ensemble.weighted_ensemble.Forecast",
    "WeightedEnsemble": "confssl.models.ensemble.weighted_ensemble.WeightedEnsemble",
    "Member": "confssl.models.ensemble.weighted_ensemble.Member",
    "Curves": "confssl.models.ensemble.curves.Curves",
    "Nodes": "confssl.models.ensemble.nodes.Nodes",
    "CompiledNodes": "confssl.models.ensemble.nodes.Nodes",  # Prediction from a file does not load Numba.
    "GaussianProcess": "confssl.models.gaussian_process.posterior.GaussianProcess",
    "Posterior": "confssl.models.gaussian_process.posterior.Posterior",
    "AdditiveKernel": "confssl.models.gaussian_process.additive_kernel.AdditiveKernel",
    "GatedKernel": "confssl.models.gaussian_process.gated_kernel.GatedKernel",
    "StepBasis": "confssl.models.gaussian_process.gated_kernel.StepBasis",
    "RelatedModel": "confssl.models.transfer.related_tables.RelatedModel",
    "ResidualModel": "confssl.models.transfer.ensemble.ResidualModel",
    "TransferEncoding": "confssl.models.transfer.ensemble.TransferEncoding",
    "TransferScaler": "confssl.models.transfer.ensemble.TransferScaler",
    "TransferKernel": "confssl.models.transfer.ensemble.TransferKernel",
    "TransferProcess": "confssl.models.transfer.ensemble.TransferProcess",
    "JobModel": "confssl.inference.job_model.JobModel",
    "SelectedTree": "confssl.models.jobs.deep_tree.SelectedTree",
    "HistoryEncoding": "confssl.models.jobs.features.HistoryEncoding",
    "JobEncoding": "confssl.models.jobs.features.JobEncoding",
    "KillRule": "confssl.models.jobs.events.KillRule",
    "HistoryRegressor": "confssl.models.jobs.history.HistoryRegressor",
    "Advisor": "confssl.models.jobs.history.Advisor",
    "BoostedTrees": "confssl.models.ensemble.nodes.BoostedTrees",
}
"""The import path of each record type. A model file can instantiate no other class."""
type SavedModel = TableModel | JobModel


def save_model(model: SavedModel, path: PathLike) -> None:
    """Write a model from `fit` to a file that `load_model` and the commands can read. An existing file is replaced."""
    with (
        atomic_write(Path(path)) as temporary_path,
        zipfile.ZipFile(temporary_path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        content = {"format_version": FORMAT_VERSION, "model": _serialise(model, archive)}
        archive.writestr("model.json", json.dumps(content))


def load_model(path: PathLike) -> SavedModel:
    """Read a model file that `save_model` or ``confssl fit`` wrote."""
    message = f"{path}: this is not a valid model file. Create one with `confssl fit FILE --out MODEL`."
    with open_file(resolve_url(path), decompress=False) as file:
        try:
            archive = zipfile.ZipFile(file)
            content = json.loads(archive.read("model.json"))
            version = content["format_version"]
            model: Any = _deserialise(content["model"], archive, version) if version <= FORMAT_VERSION else None
        except (zipfile.BadZipFile, LookupError, TypeError, ValueError) as error:
            raise InputError(message) from error
    if version > FORMAT_VERSION:
        raise InputError(f"{path}: format version {version} is from a later confssl. Upgrade to open it.")
    # Comparing names avoids importing the other kind of model.
    if type(model).__name__ not in ("TableModel", "JobModel"):
        raise InputError(message)
    return model


def is_model_file(path: PathLike) -> bool:
    """Return whether `path` has the suffix .confssl, or is an archive that contains a model."""
    if (url := resolve_url(path)).endswith(".confssl") or not path_exists(url) or is_directory(url):
        return url.endswith(".confssl")
    with open_file(url, decompress=False) as file:
        return zipfile.is_zipfile(file) and "model.json" in zipfile.ZipFile(file).namelist()


def _serialise(value: Any, archive: zipfile.ZipFile) -> dict[str, Any]:
    """Convert `value` to a JSON node. Arrays and frames are written to `archive`, and referred to by name."""
    if isinstance(value, np.ndarray):
        with archive.open(name := f"{len(archive.namelist())}.npy", "w", force_zip64=True) as file:
            np.save(file, value, allow_pickle=False)
        return {"kind": "array", "content": name}
    if isinstance(value, pd.DataFrame):
        archive.writestr(name := f"{len(archive.namelist())}.parquet", value.to_parquet(index=False))
        return {"kind": "frame", "content": name}
    if is_dataclass(value):
        content = {field.name: _serialise(getattr(value, field.name), archive) for field in fields(value)}
        return {"kind": type(value).__name__, "content": content}
    if isinstance(value, tuple):
        return {"kind": "tuple", "content": [_serialise(item, archive) for item in value]}
    return {"kind": "plain", "content": value}


def _deserialise(node: dict[str, Any], archive: zipfile.ZipFile, version: int) -> Any:
    kind, content = node["kind"], node["content"]
    if kind == "plain":
        return content
    if kind == "tuple":
        return tuple(_deserialise(item, archive, version) for item in content)
    if kind in ("array", "frame"):
        with archive.open(content) as file:
            return np.load(file, allow_pickle=False) if kind == "array" else pd.read_parquet(file)
    values = {name: _deserialise(item, archive, version) for name, item in content.items()}
    if version < 3:
        kind, values = migrate_record(kind, values)
    return import_object(RECORDS[kind])(**values)
