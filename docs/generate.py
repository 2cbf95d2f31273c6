"""Writes api.md from the docstrings, and the end of glossary.md from the report's terms: `python docs/generate.py`."""

import ast
import inspect
import re
import textwrap
from annotationlib import Format
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import confssl
from confssl.core.explanation import Explanation
from confssl.inference.job_model import JobModel
from confssl.inference.sbatch import Advice
from confssl.inference.suggest import Suggestion
from confssl.inference.table_model import TableModel
from confssl.report import leaderboard
from confssl.studies.demand import report as demand
from confssl.studies.ssl import report as ssl
from confssl.studies.tune import report as tune

DOCS = Path(__file__).parent
MARKER = "<!-- From here on, `python docs/generate.py` writes this page. Edit the source, not the page. -->\n"
RETURNED = {kind.__name__: kind for kind in (TableModel, JobModel, Advice, Explanation, Suggestion)}
GROUPS = {
    "Runs": "run fetch init InputError RunError",
    "Saved models": "fit save_model load_model augment TableModel Explanation JobModel Advice",
    "Searching": "suggest Suggestion Tuner",
    "Estimators": "GuidedRegressor HealthIndex Baseline Supervised PseudoLabeller SelfTraining CoTraining Bagging "
    "AdaBoost PrunedTreeRegressor",
    "Readers": "read_table read_swf read_sacct read_jobs read_bitbrains read_supercloud",
    "Extending": "Metric Reader Model Study StudySpec Cell Outcome Predictions scored",
}
INTERNAL = {"predict_rows", "to_dict", "iter_checkpoints", "assess_pool", "compute_partial_residuals"}
"""Methods that only other parts of confssl call."""
TERMS = {"ssl study": ssl, "demand study": demand, "tune study": tune, "leaderboard": leaderboard}


def format_signature(target: Any) -> str:
    """Return the parameters with their defaults, without annotations."""
    parameters = [
        p.replace(annotation=p.empty)
        for p in inspect.signature(target, annotation_format=Format.STRING).parameters.values()
    ]
    return str(inspect.Signature([p for p in parameters if p.name != "self"]))


def format_list(title: str, entries: list[tuple[str, str]], class_name: str, first_classes: dict[Any, str]) -> str:
    """Format names with their descriptions. One that an earlier class has described becomes a link."""
    names_by_class: dict[str, list[str]] = {}
    lines = []
    for name, text in entries:
        if (first_class := first_classes.setdefault((name, text), class_name)) == class_name:
            lines.append(f"- `{name}`{text}")
        else:
            names_by_class.setdefault(first_class, []).append(f"`{name.partition('(')[0]}`")
    lines += [
        f"- {', '.join(names)}: as for [{first_class}](#{first_class.lower()})."
        for first_class, names in names_by_class.items()
    ]
    return "\n".join([f"**{title}**\n", *lines]) if lines else ""


def convert_docstring(docstring: str, class_name: str, first_classes: dict[Any, str]) -> Iterator[str]:
    """Convert a docstring in NumPy's format to Markdown blocks."""
    summary, *sections = re.split(r"^(\w+)\n-{3,}\n", docstring.replace("``", "`"), flags=re.MULTILINE)
    for title, body in zip(["", *sections[::2]], [summary, *sections[1::2]], strict=True):
        if title in ("Parameters", "Attributes", "Returns", "Raises"):
            matches = re.findall(r"^(\S.*?)(?: : (.*))?\n((?: .*\n)*)", body + "\n", re.MULTILINE)
            entries = [
                (name, f" ({kind})" * bool(kind) + ": " + " ".join(text.split())) for name, kind, text in matches
            ]
            yield format_list(title, entries, class_name, first_classes)
        else:
            yield re.sub(r"^>>>.*(\n.+)*", r"```pycon\n\g<0>\n```", body.strip(), flags=re.MULTILINE)


def iter_attributes(kind: type) -> Iterator[tuple[str, str]]:
    """Yield the attributes that have a docstring, which Python discards and so must be parsed."""
    for first, second in pairwise(ast.parse(inspect.getsource(kind)).body[0].body):
        if isinstance(first, ast.AnnAssign) and isinstance(second, ast.Expr):
            yield ast.unparse(first.target), ": " + " ".join(second.value.value.split())


def iter_methods(kind: type) -> Iterator[tuple[str, str]]:
    for name, method in inspect.getmembers_static(kind, inspect.isfunction):
        if method.__module__.startswith("confssl") and not name.startswith("_") and name not in INTERNAL:
            text = "\n\n".join(convert_docstring(inspect.getdoc(method) or "", name, {}))
            yield name + format_signature(method), ": " + textwrap.indent(text, "  ").strip()


def format_entry(name: str, first_classes: dict[Any, str]) -> Iterator[str]:
    target = RETURNED.get(name) or getattr(confssl, name)
    yield f"### {name}"
    if name not in (*RETURNED, "InputError", "RunError", "Model", "Study", "StudySpec"):
        call = textwrap.fill(f"confssl.{name}{format_signature(target)}", 100, subsequent_indent="    ")
        yield f"```text\n{call}\n```"
    yield from convert_docstring(inspect.getdoc(target), name, first_classes)
    if inspect.isclass(target):
        if "\nAttributes\n" not in inspect.getdoc(target):
            yield format_list("Attributes", list(iter_attributes(target)), name, first_classes)
        yield format_list("Methods", list(iter_methods(target)), name, first_classes)


def format_api() -> Iterator[str]:
    groups = {title: names.split() for title, names in GROUPS.items()}
    if others := [name for name in confssl.__all__ if not any(name in names for names in groups.values())]:
        groups["Others"] = others
    yield "\n".join(
        f"- {title}: " + ", ".join(f"[{name}](#{name.lower()})" for name in names) for title, names in groups.items()
    )
    first_classes: dict[Any, str] = {}
    for title, names in groups.items():
        yield f"## {title}"
        for name in names:
            yield from format_entry(name, first_classes if title == "Estimators" else {})


def format_glossary() -> Iterator[str]:
    seen: set[tuple[str, str]] = set()
    for title, module in TERMS.items():
        rows = [f"| {term} | {meaning} |" for term, meaning in module.TERMS.items() if (term, meaning) not in seen]
        seen.update(module.TERMS.items())
        yield "\n".join([f"## In the {title}\n", "| Term | Meaning |", "|---|---|", *rows])


def build_pages() -> dict[Path, str]:
    """Return the content of each generated page. The text above the marker is kept."""
    generated = {DOCS / "api.md": format_api(), DOCS / "glossary.md": format_glossary()}
    return {
        path: "\n".join([path.read_text("utf-8").partition(MARKER)[0] + MARKER, "\n\n".join(filter(None, parts)), ""])
        for path, parts in generated.items()
    }


if __name__ == "__main__":
    for path, text in build_pages().items():
        path.write_text(text, "utf-8")
