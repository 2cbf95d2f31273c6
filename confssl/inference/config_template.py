"""Writes a commented matrix file for a user's table or job log (`confssl.init`)."""

import os
import re
from pathlib import Path

import pandas as pd
import tomlkit

from confssl.config.dataset import JOB_TABLE_FORMAT, TABLE_FORMAT, DatasetConfig, infer_format
from confssl.core.column_relations import find_column_relations
from confssl.core.errors import InputError
from confssl.data.io.filesystem import PathLike, list_files, resolve_url
from confssl.data.sources import get_reader
from confssl.data.tables.column_roles import Audit, audit_table
from confssl.data.tables.measurements import Measurements
from confssl.inference.inputs import derive_dataset_name
from confssl.inference.job_log import detect_job_log, format_comment
from confssl.studies.ssl.config import SslConfig

_LABELLED_COUNT = 60
_MAXIMISED_NAME = re.compile(
    r"throughput|goodput|bandwidth|speed|accuracy|score|efficiency|flops|hit (rate|ratio)"
    r"|\b([fqrt]ps|i?ops|[kmg]bps|auc|f1)\b|(/|\bper )(s|sec|second|min|minute|hour)\b"
)
_TEMPLATE = """\
{findings}
[datasets.{name}]
{source}goal = "{goal}"  # Inferred from the target's name: "minimise" or "maximise".
# Columns that are unknown before a run, or that only identify it.
{selection}# Conditions that every new configuration must satisfy, such as "threads <= 2 * cores".
constraints = []

# Optional domain knowledge. A shape describes the target's response: rising, falling, peaked, valley or category.
# The shapes below are placeholders. Anything omitted is inferred from the labelled rows.
[datasets.{name}.variables]
{variables}
[ssl]
datasets = ["{name}"]
task = "regression"  # or "classification", with classes = 4
labelled = {labelled}  # of {configuration_count} configurations. A list of sizes gives a learning curve.
{defaults}"""


def init(
    file: PathLike,
    target: str | None = None,
    out: PathLike | None = None,
    decimal: str | None = None,
    format: str | None = None,
    *,
    encoding: str | None = None,
) -> tuple[Path, list[str]]:
    """Audit a table or recognise a job log, and write a matrix file for it. Return its path and the findings.

    A job log needs no `target`. `format` overrides the detected format, and `encoding` the detected text encoding.
    """
    url = resolve_url(file)
    name = derive_dataset_name(url)
    path = Path(out or f"{name}.toml")
    location = url if "://" in url else Path(os.path.relpath(url, path.absolute().parent)).as_posix()
    list_files(url)  # Raises if the file is missing.
    keys = {"path": url, "format": format or infer_format(url), "decimal": decimal, "encoding": encoding}
    config = DatasetConfig.parse(keys | {"target": target}, url)
    if config.format != TABLE_FORMAT and get_reader(config).kind != "jobs":
        raise InputError(f"{url}: init reads tables and job logs, not the format {config.format!r}.")
    if log := detect_job_log(url, target, decimal, format, encoding):
        text, findings = log.format_matrix(name, location, decimal, encoding), log.findings
    elif not target:
        raise InputError(
            f"{url}: name the column to predict with --target. If this is a job log, pass --format {JOB_TABLE_FORMAT}. "
            "An sacct export needs its header line."
        )
    else:
        audit = audit_table(url, config)
        structure_findings, one_hot = _describe_structure(audit.measurements, target)
        findings = [*audit.findings, *structure_findings]
        text = _format_matrix(name, location, audit, one_hot, findings)
    try:
        with path.open("x", encoding="utf-8") as matrix_file:
            matrix_file.write(text)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Choose another name with --out.") from error
    return path, findings


def infer_goal(target: str) -> str:
    """Infer the goal from the target's name. A suffix + or - decides, and the default is to minimise.

    >>> [infer_goal(name) for name in ("run_time", "requestsPerSecond", "Throughput-", "yield+")]
    ['minimise', 'maximise', 'minimise', 'maximise']
    """
    words = re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", target).lower()
    is_maximised = target.endswith("+") or (not target.endswith("-") and _MAXIMISED_NAME.search(words))
    return "maximise" if is_maximised else "minimise"


def _describe_structure(measurements: Measurements, target: str) -> tuple[list[str], list[list[str]]]:
    """Report repeated runs, constant columns and relations among columns. Also return the one-hot groups."""
    table, runs = measurements.configurations, pd.Series(measurements.target).groupby(measurements.groups)
    findings, one_hot = [], []
    if count := len(measurements.unlabelled):
        findings.append(f"{count:,} rows have no {target}, and join the pool. If they are failed runs, remove them.")
    if runs.ngroups < len(table):
        findings.append(
            f"Configurations are repeated: {len(table):,} rows hold {runs.ngroups:,}, with a median coefficient of "
            f"variation of {(runs.std() / runs.mean().abs()).median():.1%}. No split separates a configuration's runs."
        )
    if constant := [name for name in table if table[name].nunique(dropna=False) == 1]:
        findings.append(f"Constant columns, which have no effect: {', '.join(constant)}.")
    relations = find_column_relations(table)
    for group in relations.tied_switches:
        if table[group].isin([0, 1]).all(axis=None) and (table[group].sum(axis=1) == 1).all():
            one_hot.append(group)
            findings.append(f"A one-hot group: {', '.join(group)}.")
        else:
            findings.append(f"Dependent switches, restricted to their measured combinations: {', '.join(group)}.")
    for column in relations.derived:
        findings.append(f"{column.name} is derived from {' and '.join(column.sources)}, and is computed in the pool.")
    return findings, one_hot


def _format_matrix(name: str, location: str, audit: Audit, one_hot: list[list[str]], findings: list[str]) -> str:
    config, table, defaults = audit.config, audit.measurements.configurations, SslConfig(datasets=(name,))
    configuration_count = len(audit.measurements.distinct_groups)
    grouped = {column for group in one_hot for column in group}
    variables = [column for key, column in table.items() if key not in grouped and column.nunique() > 1]
    return _TEMPLATE.format(
        findings=_format_comments(["What confssl init found:", *findings] if findings else []),
        name=name,
        source=_format_keys(path=location, target=config.target, decimal=config.decimal, encoding=config.encoding),
        goal=infer_goal(str(config.target)),
        selection=_format_keys(drop=list(config.drop), keep=config.keep, one_hot=one_hot or None),
        variables=_format_comments(list(map(_format_variable, variables))),
        labelled=_LABELLED_COUNT if configuration_count >= 2 * _LABELLED_COUNT else defaults.labelled[0],
        configuration_count=configuration_count,
        defaults=_format_keys(repeats=defaults.repeats, models=list(defaults.models)),
    ).lstrip()


def _format_variable(column: pd.Series) -> str:
    """Format an example declaration with the column's levels or range."""
    values, declaration = sorted(column.dropna().unique().tolist()), tomlkit.inline_table()
    if column.dtype.kind == "f":
        values = [int(value) if value.is_integer() else value for value in values]
        declaration.update(
            shape="rising", **({"levels": values} if len(values) <= 8 else {"range": [values[0], values[-1]]})
        )
    else:
        declaration.update(levels=values[:20])
    return tomlkit.dumps({column.name: declaration}).strip()


def _format_keys(**values: object) -> str:
    return tomlkit.dumps({key: value for key, value in values.items() if value is not None})


def _format_comments(lines: list[str]) -> str:
    return "".join(f"{format_comment(line)}\n" for line in lines)
