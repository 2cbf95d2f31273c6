"""Fits a model to one data set (`confssl.fit`), or generates model-labelled rows for it (`confssl.augment`)."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from confssl.config.dataset import DatasetConfig
from confssl.config.loader import MatrixLike
from confssl.core.console import escape_control_codes
from confssl.core.errors import InputError
from confssl.core.metrics import MAE, MRE
from confssl.core.number_format import apply_spellings
from confssl.data.io.filesystem import PathLike, Paths
from confssl.data.tables.column_roles import Audit, Role, infer_column_roles
from confssl.data.tables.measurements import Measurements
from confssl.data.tables.runs import Runs
from confssl.data.tables.type_inference import Table
from confssl.inference.inputs import load_input
from confssl.inference.serialization import SavedModel
from confssl.inference.table_model import TableModel, append_columns
from confssl.models.guided import GuidedRegressor
from confssl.models.pseudo_labels.labeller import PseudoLabeller
from confssl.studies.ssl.config import SslConfig
from confssl.studies.ssl.tasks import configure_estimator
lazy from confssl.inference.job_model import fit_jobs


def fit(
    source: MatrixLike | Paths,
    target: str | None = None,
    *,
    drop: Sequence[str] = (),
    dataset: str | None = None,
    data: PathLike | None = None,
    model: str | None = None,
    all_jobs: bool = False,
    related: Paths = (),
    encoding: str | None = None,
) -> SavedModel:
    """Fit a model to a table or a job trace, given as a file or as a matrix's `dataset`.

    For a table, `GuidedRegressor` is fitted to all rows. For a trace, `model` is "history" or "tree", fitted as in the
    demand study or, with `all_jobs`, refitted to the held-out jobs too. From a table without a matrix, the failed runs,
    identifiers and other outputs are excluded as by `init`, and the model's `summary` lists them. A table's model also
    learns from the `related` data sets of its configuration or, without a matrix, from the `related` files, which must
    have the same target. `encoding` overrides the text encoding of files without a matrix.
    """
    inputs = load_input(source, target, drop, dataset, data, related, encoding)
    audit, seed = inputs.data, inputs.source.get_seed(0)
    choices = ("guided",) if isinstance(audit, Audit) else ("history", "tree")
    if model not in (None, *choices):
        raise InputError(f"--model: {inputs.source.name} can be fitted with {' or '.join(choices)}, not {model!r}.")
    if not isinstance(audit, Audit):
        return fit_jobs(audit, inputs.source.url, inputs.spec, model or "history", seed, all_jobs)
    fitted = fit_table(audit.measurements, inputs.spec, audit.config, seed, inputs.related)
    if not inputs.has_matrix:
        return replace(fitted, summary=" ".join([fitted.summary, *audit.findings]))
    # A matrix is used as written, so a suspected output only causes a warning.
    table = audit.measurements.configurations.assign(**{fitted.target: audit.measurements.target})
    roles = infer_column_roles(Runs.from_table(inputs.source.url, fitted.target, Table(table, table)), audit.config)
    outputs = tuple(roles.list_columns(Role.OUTPUT))
    warnings = (
        f"{name} looks like a second output. Unless it is known before a run, add it to `drop`: it leaks the target."
        for name in outputs
    )
    return replace(fitted, summary=" ".join([fitted.summary, *warnings]), outputs=outputs)


def fit_table(
    measurements: Measurements,
    spec: SslConfig,
    config: DatasetConfig,
    seed: int,
    related: Mapping[str, tuple[pd.DataFrame, np.ndarray]] | None = None,
) -> TableModel:
    """Fit `GuidedRegressor` to all of `measurements`, and summarise its out-of-fold error."""
    X, y = measurements.configurations, measurements.target
    model = configure_estimator(GuidedRegressor(), spec, config, seed, classes=None)
    model.fit(X, y, measurements.groups, related=list((related or {}).values()))
    out_of_fold = model.scale_.inverse_transform(model.held_out_)
    summary = f"{config.target} from {len(y):,} {'simulated ' * config.simulated}rows. "
    summary += f"Out of fold, the MAE is {MAE.score(y, out_of_fold):.4g}"
    summary += f", and the mean relative error {MRE.score(y, out_of_fold):.1f}%." if y.all() else "."
    if related:
        tables = zip(related.items(), model.trust_, strict=True)
        descriptions = [f"{name} ({len(target):,} rows, trust {trust:.2f})" for (name, (_, target)), trust in tables]
        summary += f" It also learnt from all of {', '.join(descriptions)}."
    return TableModel(
        target=str(config.target),
        forecast=model.forecast_,
        knowledge=config.knowledge.model_dump(mode="json", exclude_defaults=True),
        measured=X.drop_duplicates(),
        unmeasured=measurements.unlabelled,
        decimal=config.decimal,
        summary=summary,
        spellings=measurements.spellings,
    )


def augment(
    source: MatrixLike,
    target: str | None = None,
    *,
    drop: Sequence[str] = (),
    dataset: str | None = None,
    data: PathLike | None = None,
    confidence: float = 0.0,
    as_text: bool = False,
    encoding: str | None = None,
) -> pd.DataFrame:
    """Generate new configurations for a table, each with a model-labelled target and a `confidence` from 0 to 1.

    Only rows with at least `confidence` are returned. The table is specified as for `fit`.
    """
    inputs = load_input(source, target, drop, dataset, data, encoding=encoding)
    if not isinstance(audit := inputs.data, Audit):
        raise InputError(f"{inputs.source.name} is a job trace. Only a table of configurations can be augmented.")
    for finding in audit.findings:
        logging.getLogger(__name__).warning(escape_control_codes(finding))
    config, rows, related = audit.config, audit.measurements, list(inputs.related.values())
    labeller = configure_estimator(PseudoLabeller(), inputs.spec, config, inputs.source.get_seed(0), classes=None)
    pool = labeller.fit(rows.configurations, rows.target, rows.groups, rows.unlabelled, related=related).pool_
    labelled = apply_spellings(pool.configurations, rows.spellings, as_text).assign(**{str(config.target): pool.values})
    labelled = append_columns(labelled, pd.DataFrame({"confidence": pool.confidence, "origin": "model-labelled"}))
    return labelled[pool.confidence >= confidence].reset_index(drop=True)
