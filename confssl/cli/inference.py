"""The commands that learn from a user's data and apply the model: init, fit, predict, augment, suggest, explain."""

import shlex
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, cast

from typer import Argument, Exit, Option

import confssl
from confssl.cli import single_job
from confssl.cli.options import Data, Scheduler, check_output_path, write_csv
from confssl.core.console import create_console, escape_control_codes, print_message
from confssl.core.errors import InputError
lazy from confssl.config.loader import is_matrix
lazy from confssl.core.files import translate_write_errors, write_text
lazy from confssl.inference.inputs import list_input_files, load_table_model
lazy from confssl.inference.job_model import JobModel
lazy from confssl.inference.table_model import TableModel
lazy from confssl.report.explanation import build_explanation_document
lazy from confssl.report.render import print_summary, render_page
lazy from confssl.runner.cluster import ClusterOptions, open_client

ModelFile = Annotated[str, Argument(metavar="MODEL", help="A model file from `confssl fit`.")]
Target = Annotated[str | None, Option(metavar="COLUMN", help="The column to predict, for a file without a matrix.")]
Drop = Annotated[list[str] | None, Option(metavar="COLUMN", help="Exclude this column of the file. Repeatable.")]
DatasetName = Annotated[str | None, Option(metavar="NAME", help="The data set to use, if the matrix has several.")]
TextEncoding = Annotated[
    str | None, Option(metavar="NAME", help="The text encoding of input files, such as cp1250.  [default: detected]")
]
OutputFile = Annotated[Path | None, Option(metavar="FILE", help="The CSV file to write.  [default: standard output]")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an output file that exists.")]


def init(
    file: Annotated[str, Argument(help="A table of measured configurations, or a job log.")],
    target: Annotated[str | None, Option(metavar="COLUMN", help="The column to predict. Optional for jobs.")] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="The matrix file to write.  [default: NAME.toml]")] = None,
    decimal: Annotated[str | None, Option(metavar="MARK", help="The decimal mark, if 1,234 is ambiguous.")] = None,
    format: Annotated[str | None, Option(metavar="NAME", help="The file's format.  [default: detected]")] = None,
    encoding: TextEncoding = None,
) -> None:
    """Write a commented matrix file for a table or a job log."""
    if decimal not in (None, ".", ","):
        raise InputError(f"--decimal must be '.' or ',', not {decimal!r}.")
    path, findings = confssl.init(file, target, out, decimal, format, encoding=encoding)
    print_message("\n".join(f"- {finding}" for finding in findings or ["The audit found no problems."]))
    print_message(f"Wrote {path}. Review it, then: confssl run {shlex.quote(str(path))}")


def fit(
    source: Annotated[str, Argument(metavar="FILE", help="A matrix file, a table or a job trace.")],
    out: Annotated[Path, Option(metavar="FILE", help="The model file to write.")] = Path("model.confssl"),
    target: Target = None,
    drop: Drop = None,
    dataset: DatasetName = None,
    data: Data = None,
    model: Annotated[str | None, Option(metavar="NAME", help="For a trace, the model to fit.")] = None,
    all_jobs: Annotated[
        bool, Option("--all-jobs", help="For a trace: refit to all jobs after measuring the test error.")
    ] = False,
    related: Annotated[
        list[str] | None, Option(metavar="FILE", help="Another table of the same system to learn from. Repeatable.")
    ] = None,
    encoding: TextEncoding = None,
    overwrite: Overwrite = False,
) -> None:
    """Fit a model to a table or a job trace, and save it."""
    related = related or []
    check_output_path(out, overwrite, lambda: list_input_files([source, *related], data))
    fitted = confssl.fit(
        source,
        target,
        drop=drop or (),
        dataset=dataset,
        data=data,
        model=model,
        all_jobs=all_jobs,
        related=related,
        encoding=encoding,
    )
    with translate_write_errors(out):
        confssl.save_model(fitted, out)
    print_message(f"Saved {out}: {fitted.summary}")


def predict(
    model: ModelFile,
    arguments: Annotated[
        list[str] | None,
        Argument(metavar="FILE", help="Configurations, jobs in the format of the model's trace, or a batch script."),
    ] = None,
    out: OutputFile = None,
    level: Annotated[float | None, Option(help="For a table: the coverage of the interval.  [default: 0.9]")] = None,
    quantile: Annotated[float | None, Option(help="For jobs: the quantile to advise.  [default: 0.95]")] = None,
    scheduler: Scheduler = None,
    encoding: TextEncoding = None,
    overwrite: Overwrite = False,
) -> None:
    """Predict the target of new configurations or jobs.

    Each configuration gets a prediction interval, and each job an advised resource request.

    Specify a single job as for sbatch: by a batch script, as FILE or on standard input, and by options such as --time,
    --mem, --job-name, --account, --qos, --gpus, -n, -c and -N. --user and --submit-time are also accepted.
    The output is then an sbatch option.
    """
    files, job_options = single_job.split_arguments(arguments or [])
    check_output_path(out, overwrite, lambda: [model, *list_input_files(files)])
    fitted = confssl.load_model(model)
    is_job_model = hasattr(fitted, "advise")  # Unlike isinstance, this does not import the other kind of model.
    if (level if is_job_model else quantile) is not None:
        raise InputError("--level applies only to a model of a table, and --quantile only to a model of jobs.")
    if not is_job_model:
        if job_options or len(files) != 1:
            raise InputError(f"{model} is a model of a table. Pass one file of configurations, and no sbatch options.")
        level = 0.9 if level is None else level
        write_csv(cast("TableModel", fitted).predict_parts(files[0], level, encoding=encoding), out)
    elif not files or single_job.is_script(files[0]):
        if out or scheduler:
            raise InputError("--out and --scheduler apply only to a file of jobs. Advice for a single job is printed.")
        single_job.print_advice(cast("JobModel", fitted), files, job_options, quantile)
    elif job_options:
        raise InputError(f"sbatch options apply only to a batch script, and {files[0]} does not begin with #!.")
    else:
        with open_client(ClusterOptions(scheduler=scheduler)) if scheduler else nullcontext():
            predictions = cast("JobModel", fitted).predict(files, quantile, encoding=encoding).persist()
            write_csv((partition.compute() for partition in predictions.partitions), out)


def augment(
    source: Annotated[str, Argument(metavar="FILE", help="A matrix file or a table.")],
    out: OutputFile = None,
    target: Target = None,
    drop: Drop = None,
    dataset: DatasetName = None,
    data: Data = None,
    confidence: Annotated[float, Option(min=0, max=1, help="Write only rows with at least this confidence.")] = 0.0,
    encoding: TextEncoding = None,
    overwrite: Overwrite = False,
) -> None:
    """Write new configurations with model-labelled targets."""
    check_output_path(out, overwrite, lambda: list_input_files([source], data))
    pool = confssl.augment(
        source,
        target,
        drop=drop or (),
        dataset=dataset,
        data=data,
        confidence=confidence,
        as_text=True,
        encoding=encoding,
    )
    write_csv([pool], out)


def suggest(
    file: Annotated[str, Argument(metavar="FILE", help="A model file or, in a search, a table of runs or a matrix.")],
    minimise: Annotated[
        str | None, Option("--minimise", "--minimize", metavar="[COLUMN]", help="Search for the column's minimum.")
    ] = None,
    maximise: Annotated[
        str | None, Option("--maximise", "--maximize", metavar="[COLUMN]", help="Search for the column's maximum.")
    ] = None,
    cost: Annotated[str | None, Option(metavar="EXPRESSION", help='The cost, such as "cores * 3 + memory".')] = None,
    at_least: Annotated[float | None, Option(help="The lower bound on the target.")] = None,
    at_most: Annotated[float | None, Option(help="The upper bound on the target.")] = None,
    confidence: Annotated[float, Option(help="The confidence with which the bound must hold.")] = 0.9,
    count: Annotated[
        int | None, Option(min=1, max=1000, metavar="N", help="The number of rows.  [default: 5, or 1 in a search]")
    ] = None,
    where: Annotated[str | None, Option(metavar="EXPRESSION", help='A constraint, such as "size == 64".')] = None,
    candidates: Annotated[str | None, Option(metavar="FILE", help="Choose among this table's rows.")] = None,
    related: Annotated[
        list[str] | None, Option(metavar="FILE", help="In a search: another table of the same system. Repeatable.")
    ] = None,
    target: Target = None,
    drop: Drop = None,
    dataset: DatasetName = None,
    data: Data = None,
    seed: Annotated[
        int | None, Option(min=0, metavar="N", help="The search's seed.  [default: the matrix's, or 0]")
    ] = None,
    shell: Annotated[bool, Option("--shell", help="Print shell-quoted values, without a header.")] = False,
    out: OutputFile = None,
    encoding: TextEncoding = None,
    overwrite: Overwrite = False,
) -> None:
    """Suggest configurations to deploy or to measure next.

    With --minimise or --maximise, they are the next step of a Bayesian optimisation, which may start from no runs.

    With --cost and a bound, they are the cheapest that a model predicts to meet it. Otherwise they are those that
    would reduce the model's uncertainty most.
    """
    if shell and out:
        raise InputError("--shell and --out are mutually exclusive: one prints the rows, the other writes a CSV file.")
    has_cost_goal = (cost, at_least, at_most) != (None, None, None)
    sources = [file, *filter(None, [candidates]), *(related or ())]
    check_output_path(out, overwrite, lambda: list_input_files(sources, data, is_search=True))
    if minimise is not None or maximise is not None or is_matrix(file):
        if has_cost_goal:
            raise InputError("--cost, --at-least and --at-most require a model file, without --minimise or --maximise.")
        suggestion = confssl.suggest(
            file,
            minimise=None if minimise is None else minimise or True,
            maximise=None if maximise is None else maximise or True,
            count=count or 1,
            where=where,
            candidates=candidates,
            related=related or (),
            target=target,
            drop=drop or (),
            dataset=dataset,
            data=data,
            seed=seed,
            as_text=True,
            encoding=encoding,
        )
        print_message(suggestion.summary, sys.stderr)
        rows = suggestion.rows
    elif related or target or drop or dataset or data or seed is not None:
        raise InputError("--related, --target, --drop, --dataset, --data and --seed require --minimise or --maximise.")
    elif not has_cost_goal:
        rows = load_table_model(file).to_measure(count or 5, where, candidates, as_text=True, encoding=encoding)
    elif cost is None:
        raise InputError("--at-least and --at-most require --cost, an expression over the variables to minimise.")
    else:
        rows = load_table_model(file).cheapest(
            cost, at_least, at_most, confidence, count or 5, where, candidates, as_text=True, encoding=encoding
        )
        if rows.empty:
            message = f"No configuration within the measured ranges meets the goal with confidence {confidence:g}."
            print_message(message, sys.stderr)
    if rows.empty:
        raise Exit(1)
    if shell:
        text = "\n".join(shlex.join(map(str, row)) for row in rows.astype(object).fillna("").to_numpy())
        print(escape_control_codes(text) if sys.stdout.isatty() else text)
    else:
        write_csv([rows], out)


def explain(
    model: ModelFile,
    out: Annotated[Path | None, Option(metavar="FILE", help="Also write all values to this CSV file.")] = None,
    page: Annotated[Path | None, Option(metavar="FILE", help="Also write the charts to this HTML file.")] = None,
    log: Annotated[bool, Option("--log", help="Explain the variance of the target's logarithm.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Show which options affect the target, alone and in pairs.

    Reports each option's share of the variance (its total Sobol index), the strongest pairwise interactions and each
    option's partial dependence curve, with 90% intervals.
    """
    if out and out.suffix.lower() in (".html", ".htm"):
        raise InputError(f"--out writes CSV. For HTML, pass --page {out}.")
    if out and page and out.resolve() == page.resolve():
        raise InputError(f"--out and --page must be different files, but both are {out}.")
    check_output_path(out, overwrite, lambda: [model])
    check_output_path(page, overwrite, lambda: [model], "--page")
    if not isinstance(fitted := confssl.load_model(model), TableModel):
        raise InputError(f"{model} is a model of jobs. Only a model of a table of configurations can be explained.")
    explanation = fitted.explain(log=log)
    document = build_explanation_document(explanation, fitted.target, fitted.summary)
    if out:
        write_csv([explanation.to_frame()], out)
    if page:
        with translate_write_errors(page):
            write_text(page, render_page(document))
    console = create_console(stderr=False)
    console.print(f"A model of {fitted.summary}")
    print_summary(console, document.sections)
    console.print(f"\nThe curves are in {page}." if page else "\nFor the curves, pass --page FILE.html.")
