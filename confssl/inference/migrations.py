"""Converts the records of model files in formats 1 and 2 to the current dataclasses."""

from dataclasses import replace
from typing import Any

import numpy as np

lazy from confssl.models.ensemble.weighted_ensemble import compute_variance_weights
lazy from confssl.models.gaussian_process.posterior import GaussianProcess, Posterior
lazy from confssl.models.transfer.ensemble import TransferKernel

_RENAMES = {
    "Axis": ("VariableEncoder", {"usual": "fill_value", "has_gaps": "has_missing"}),
    "Encoding": ("Encoding", {"axes": "variables"}),
    "Curves": ("Curves", {"owners": "variable_indices", "level": "intercept"}),
    "Forecast": (
        "Forecast",
        {"blend": "ensemble", "misses": "residual_quantiles", "new_category_spreads": "unseen_category_stds"},
    ),
    "Blend": ("WeightedEnsemble", {"shares": "weights", "floor": "min_std"}),
    "Member": ("Member", {"prior": "curves", "correction": "model"}),
    "Kernel": ("AdditiveKernel", {"settings": "hyperparameters"}),
    "Basis": ("StepBasis", {}),
    "Kernels": (
        "GatedKernel",
        {"main": "linear_weights", "pairs": "quadratic_weights", "gates": "gate_weights", "size": "amplitude"}
        | {"tilts": "amplitude_slopes", "outliers": "outlier_factors"},
    ),
    "RelatedModel": (
        "RelatedModel",
        {"smooth": "smooth_model", "smooth_share": "smooth_weight", "trees": "residual_trees"}
        | {"log_spread": "log_std", "has_pattern": "has_signal"},
    ),
    "RelatedEncoding": ("TransferEncoding", {"axes": "variables"}),
    "Inputs": (
        "TransferScaler",
        {"variables": "variable_width", "centre": "means", "size": "stds", "has_pattern": "has_signal"},
    ),
    "RelatedBlend": ("WeightedEnsemble", {"shares": "weights"}),
    "ResidualBlend": ("ResidualModel", {"blend": "ensemble"}),
    "Boosted": ("BoostedTrees", {}),
    "JobModel": ("JobModel", {"encoding": "history_encoding", "start": "start_time"}),
    "HistoryEncoding": (
        "HistoryEncoding",
        {"visible": "visible_fields", "request": "request_field", "own": "field_encoding", "usual": "median_target"},
    ),
    "JobEncoding": ("JobEncoding", {"fills": "fill_values"}),
    "KillRule": ("KillRule", {"enforced": "is_enforced", "grace": "grace_seconds"}),
    "Correction": ("HistoryRegressor", {"capped": "is_capped", "whole": "is_integer"}),
    "Advisor": (
        "Advisor",
        {"over_guess": "ratio_to_guess", "under_request": "ratio_to_request", "share_of_request": "fraction_of_request"}
        | {"stand_in": "default_request", "grace": "max_excess", "for_strangers": "cold_start_minimum"},
    ),
}
"""For each record type of formats 1 and 2, its current name and those of its renamed fields."""


def migrate_record(kind: str, fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Convert a record of format 1 or 2 to the current type and fields. Other records are returned unchanged.

    The records within `fields` are already converted.
    """
    match kind:
        # These kernels lack one field, which was stored in their process and is filled in with it.
        case "Kernel":
            fields = fields | {"variable_indices": None}
        case "Kernels":
            fields = fields | {"basis": None}
        case "GaussianProcess":
            return _migrate_process(replace(fields["kernel"], variable_indices=fields["owners"]), fields)
        case "SampledProcess":
            return _migrate_process(replace(fields["kernels"], basis=fields["basis"]), fields)
        case "RelatedProcess":
            return _migrate_transfer_process(fields)
        case "Blend":
            fields = fields | {"variance_weights": compute_variance_weights(fields["members"])}
        case "JobModel":
            fields = fields | {"jobs": fields["jobs"].rename(columns={"taught": "_is_advisor_example"})}
    kind, new_names = _RENAMES.get(kind, (kind, {}))
    return kind, {new_names.get(name, name): value for name, value in fields.items()}


def _migrate_process(kernel: Any, fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    posterior = kernel.condition(fields["x"], fields["y"])
    return "GaussianProcess", {"posterior": posterior, "target_mean": fields["mean"], "target_std": fields["size"]}


def _migrate_transfer_process(fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Recover each row's noise from the stored Cholesky factor. The target was not stored, and no variance needs it."""
    x, arrays = fields["x"], [np.array([fields[name]]) for name in ("slope_covariance", "sizes", "noise")]
    kernel = TransferKernel(fields["inputs"], *arrays)
    noise = np.square(fields["root"]).sum(axis=1) - kernel.compute_variance(kernel.extract_features(x))
    process = GaussianProcess(Posterior(kernel, x, np.zeros(len(x)), noise), fields["mean"], fields["size"])
    return "TransferProcess", {
        "mean_kernel_process": process,
        "intercept": fields["mean"],
        "slopes": fields["slopes"],
        "component_weights": fields["weights"],
    }
