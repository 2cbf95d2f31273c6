"""The schema of a data set: its location, its format, and the domain knowledge about its variables."""

import codecs
from collections.abc import Callable, Mapping
from functools import cache
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PrivateAttr, field_validator, model_validator

from confssl.config.expressions import Expression
from confssl.config.job_columns import JobColumns
from confssl.config.schema import ConfigModel, Names
from confssl.core import registry
from confssl.core.number_format import has_float_collision

Shape = Literal["rising", "falling", "peaked", "valley", "category"]
ExpressionText = Annotated[str, AfterValidator(lambda text: Expression(text).text)]
TABLE_FORMAT, JOB_TABLE_FORMAT = "table", "jobs"
MAX_POOL_ROWS = 1_000_000
DESCRIPTIVE_KEYS = {"path", "other_paths", "title", "credit", "source", "sha256", "role"}
"""The keys that affect no score."""


class Variable(ConfigModel):
    """The declared properties of one variable. Omitted ones are inferred from the labelled rows."""

    shape: Shape | None = None
    scale: Literal["log", "linear"] | None = None
    range: tuple[float, float] | None = None
    levels: Annotated[tuple[float | str, ...], Field(min_length=1)] | None = None
    formula: ExpressionText | None = None
    _original: dict[str, tuple[Any, ...]] = PrivateAttr(default_factory=dict)

    @model_validator(mode="wrap")
    @classmethod
    def _keep_original_types(cls, content: Any, validate: Callable[[Any], Self]) -> Self:
        levels = content.get("levels") if isinstance(content, Mapping) else None
        if isinstance(levels, list | tuple) and has_float_collision(levels):
            content = {**content, "levels": list(map(str, levels))}
        variable = validate(content)
        if isinstance(content, Mapping):
            variable._original = {key: tuple(content[key]) for key in ("levels", "range") if getattr(variable, key)}
        return variable

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.range and self.range[0] > self.range[1]:
            raise ValueError(f"range must be [lowest, highest], not {list(self.range)}.")
        if self.shape == "category" and (self.range or self.scale or self.formula):
            raise ValueError("a category has no range, scale or formula. Give its levels instead.")
        return self

    def get_original(self, key: Literal["levels", "range"]) -> tuple[Any, ...]:
        """Return the levels or the range before their conversion to float: 4 and not 4.0, True and not 1.0."""
        return self._original.get(key) or getattr(self, key) or ()


@cache
def _get_default_variable() -> Variable:
    return Variable()


class Knowledge(ConfigModel):
    """Declared shapes and ranges, and the constraints that every legal configuration satisfies."""

    variables: dict[str, Variable] = Field(default_factory=dict)
    constraints: tuple[ExpressionText, ...] = ()
    one_hot: tuple[tuple[str, ...], ...] = ()
    views: tuple[Annotated[tuple[str, ...], Field(min_length=1)], ...] = ()

    @model_validator(mode="after")
    def _validate_views(self) -> Self:
        if len(self.views) == 1:
            raise ValueError("co-training needs two or more views. Add one, or omit views.")
        return self

    def get_variable(self, name: str) -> Variable:
        return self.variables.get(name) or _get_default_variable()

    def list_columns(self) -> list[str]:
        """Return every column that a declaration refers to."""
        formulas = [variable.formula for variable in self.variables.values() if variable.formula]
        in_expressions = [name for text in (*self.constraints, *formulas) for name in Expression(text).names]
        in_groups = [name for group in (*self.one_hot, *self.views) for name in group]
        return list(dict.fromkeys([*self.variables, *in_expressions, *in_groups]))


def infer_format(path: str) -> str:
    """Return the format named by one of the last two suffixes of `path`, or else the table format."""
    suffixes = path.lower().rpartition("/")[2].split(".")[1:][-2:]
    matches = (name for name in registry.list_names("format") if name in suffixes and name != JOB_TABLE_FORMAT)
    return next(matches, TABLE_FORMAT)


class DatasetConfig(Knowledge):
    """A `[datasets.NAME]` table."""

    path: str | tuple[str, ...] = ""
    each: str | None = None
    format: str = TABLE_FORMAT
    target: str | None = None
    goal: Literal["minimise", "maximise"] | None = None
    features: Names = ()
    drop: Names = ()
    group: str | None = None
    keep: ExpressionText | None = None
    pool: Annotated[int, Field(ge=0, le=MAX_POOL_ROWS, strict=True)] = 3000
    related: Names = ()
    """Data sets of the same system, all of whose rows are training data."""
    columns: Names = ()
    fields: JobColumns | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    month: str | None = None
    per_group: bool = False
    sample: Annotated[int, Field(ge=1, strict=True)] | None = None
    fewest_groups: int = 0
    simulated: bool = False
    title: str = ""
    credit: str = ""
    source: str = ""
    other_paths: Names = ()
    sha256: Annotated[str, Field(pattern="^[0-9a-fA-F]{64}$")] | None = None
    role: Literal["development", "evaluation"] | None = None
    """Whether settings may be chosen on this data set, or it is only used for reporting."""

    @model_validator(mode="before")
    @classmethod
    def _add_default_format(cls, content: object) -> object:
        if isinstance(content, dict) and content.get("fields"):
            return {"format": JOB_TABLE_FORMAT, **content}
        if not (isinstance(content, dict) and "path" in content):
            return content
        path = content["path"]
        return {"format": infer_format(str(path[0] if isinstance(path, list | tuple) and path else path)), **content}

    @field_validator("path", mode="before")
    @classmethod
    def _validate_path(cls, path: object) -> object:
        paths = path if isinstance(path, list | tuple) else [path]
        if not (paths and all(isinstance(item, str) for item in paths)):
            raise ValueError(f"expected a file name in quotes, or for a job trace a list of names, not {path!r}.")
        return path

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, encoding: str | None) -> str | None:
        try:
            codecs.lookup(encoding or "utf-8")
        except LookupError:
            raise ValueError(f"expected the name of a codec, such as 'cp1250', not {encoding!r}.") from None
        return encoding

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if ("path" in self.model_fields_set) == bool(self.each):
            raise ValueError("give either path, for one data set, or each, for one per file that matches.")
        if self.per_group and self.sample:
            raise ValueError("give per_group or sample, not both.")
        if self.per_group and not self.group:
            raise ValueError("per_group needs group: the column whose rows are averaged.")
        inputs = {name.casefold() for name in (*self.features, *self.list_columns())}
        if self.target and self.target.casefold() in inputs:
            raise ValueError(f"the target {self.target!r} cannot also be a variable or part of a constraint.")
        return self

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.path,) if isinstance(self.path, str) else self.path

    @property
    def knowledge(self) -> Knowledge:
        return Knowledge(**{key: getattr(self, key) for key in Knowledge.model_fields})
