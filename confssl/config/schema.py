"""The base class of all configuration tables, and the schemas of estimators and studies."""

import json
from collections.abc import Callable, Iterator, Mapping
from datetime import date, time
from itertools import product
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from confssl.config.user_code import compute_code_fingerprint, import_object
from confssl.core import registry
from confssl.core.errors import InputError, suggest_choice


def deduplicate(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Remove duplicates from a list that must not be empty."""
    if not values:
        raise ValueError("give at least one value.")
    return tuple(dict.fromkeys(values))


ScalarOrList = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
Distinct = AfterValidator(deduplicate)
Names = Annotated[tuple[str, ...], ScalarOrList]
Proportion = Annotated[float, Field(gt=0, le=1, strict=True)]
Repeats = Annotated[int, Field(ge=1, le=10_000, strict=True)]
WITHOUT_RELATED = " without related"
"""The suffix of a model's control, which is fitted without the related tables."""


class ConfigModel(BaseModel):
    """An immutable table of a matrix file. Unknown keys are errors."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, populate_by_name=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, content: Any) -> Any:
        if isinstance(content, Mapping):
            keys = [field.alias or name for name, field in cls.model_fields.items()]
            for key in content:
                if key not in keys and key not in cls.model_fields:
                    raise ValueError(f"unknown key {key!r}. {suggest_choice(str(key), keys)}")
        return content

    @classmethod
    def parse(cls, content: Any, origin: str, table: str = "") -> Self:
        """Validate `content`, or raise an `InputError` that names `origin`, `table` and the invalid key."""
        try:
            return cls.model_validate(content)
        except ValidationError as failure:
            error = failure.errors()[0]
            location = ".".join(part for part in (table, *error["loc"]) if part and isinstance(part, str))
            if error["type"] == "value_error":
                reason = str(error["ctx"]["error"])
            elif error["type"] == "missing":
                reason = "this key is required."
            else:
                reason = f"{error['msg'].replace('Tuple', 'List').replace('tuple', 'list')}, not {error['input']!r}."
            raise InputError(": ".join(filter(None, [origin, location, reason]))) from None


class EstimatorConfig(ConfigModel):
    """An `[estimators.NAME]` table: a class named by import path, with its parameters."""

    class_path: Annotated[str, Field(alias="class", pattern=r"^\w+(\.\w+)+$")]
    params: dict[str, Any] = Field(default_factory=dict)
    sweep: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)
    inputs: Literal["history"] | None = None

    @field_validator("params", "sweep", mode="before")
    @classmethod
    def _validate_serialisable(cls, value: Any) -> Any:
        return _to_serialisable(value)

    @model_validator(mode="after")
    def _validate_sweep(self) -> Self:
        if conflicts := self.params.keys() & self.sweep:
            raise ValueError(f"{conflicts.pop()} is in both params and sweep. Remove one.")
        for key, values in self.sweep.items():
            if len(set(map(_format_value, values))) < len(set(map(repr, values))):
                raise ValueError(f"two values of {key} in sweep would give their models the same name. Remove one.")
        return self

    @property
    def is_built_in(self) -> bool:
        """Whether it is a class of confssl with default parameters."""
        return self.class_path.startswith("confssl.") and self.class_path.count(".") > 1 and not self.params

    def dump_settings(self) -> dict[str, Any]:
        """Return the values that distinguish its cells from those of other estimators."""
        return {"params": {}} | self.model_dump(exclude_defaults=True)

    def expand_sweep(self, name: str) -> dict[str, Self]:
        """Return one configuration for each combination of the sweep's values, by model name.

        >>> list(EstimatorConfig(class_path="a.B", sweep={"gamma": [0.1, 2.0], "kernel": ["rbf"]}).expand_sweep("svr"))
        ['svr[gamma=0.1,kernel=rbf]', 'svr[gamma=2.0,kernel=rbf]']
        """
        configs = {}
        for values in product(*self.sweep.values()):
            params = dict(zip(self.sweep, values, strict=True))
            label = ",".join(f"{key}={_format_value(value)}" for key, value in params.items())
            configs[f"{name}[{label}]" if label else name] = self.model_copy(
                update={"params": self.params | params, "sweep": {}}
            )
        return configs

    def reject_inputs(self, name: str) -> None:
        """Raise if `inputs` is set. Studies that would ignore the key call this."""
        if self.inputs:
            raise InputError(f"estimators.{name}: inputs is for models of jobs. Remove it.")

    def load(self) -> Any:
        """Import the object at `class_path`."""
        return import_object(self.class_path)

    def build(self) -> Any:
        """Create a scikit-learn estimator."""
        # Checked before the call, so that a matrix cannot execute an arbitrary function.
        target = self.load()
        if not (isinstance(target, type) and all(hasattr(target, method) for method in ("fit", "get_params"))):
            raise InputError(f"estimator {self.class_path}: this is not a scikit-learn estimator class.")
        return self.instantiate()

    def build_arguments(self) -> dict[str, Any]:
        """Return `params`, with nested estimator tables instantiated."""
        return {key: _build_parameter(value) for key, value in self.params.items()}

    def instantiate(self) -> Any:
        """Create an instance. A parameter such as ``svr__C`` is set on the nested estimator."""
        params = self.build_arguments()
        nested = {key: params.pop(key) for key in list(params) if "__" in key}
        try:
            instance = self.load()(**params)
            return instance.set_params(**nested) if nested else instance
        except (TypeError, ValueError) as error:
            raise InputError(f"estimator {self.class_path}: {error}. Check its params.") from error

    def compute_fingerprint(self) -> str:
        """Hash the user's code behind the class and its parameters, and the files that the parameters name."""
        values = list(_iter_nested(self.model_dump(by_alias=True)))
        class_paths = [str(value["class"]) for value in values if isinstance(value, dict) and "class" in value]
        return compute_code_fingerprint(
            class_paths, [str(value) for value in values if isinstance(value, str | PurePath)]
        )


class StudySpec(ConfigModel):
    """A study's table in the matrix file. A study with further keys defines a subclass."""

    datasets: Annotated[Names, Distinct]
    models: Annotated[Names, Distinct]
    repeats: Repeats = 1
    against: Names = ()
    metrics: Names = ()
    estimators: dict[str, EstimatorConfig] = Field(default_factory=dict, exclude=True, repr=False)
    """The matrix's `[estimators]` tables, which `load_matrix` fills in."""

    def definition(self, study: str, name: str, key: str = "models") -> EstimatorConfig:
        """Return the class and parameters that a model name refers to."""
        if name in self.estimators:
            return self.estimators[name]
        try:
            path = registry.get_import_path(f"{study} model", name, [*self.estimators, "sklearn.svm.SVR"])
        except InputError as error:
            raise InputError(f"{study}.{key}: {error}") from None
        return EstimatorConfig.parse({"class": path}, f"model {name!r}")


def load_component(kind: str, name: str, base: type) -> Any:
    """Import the subclass or instance of `base` that a registered name or an import path refers to."""
    component = import_object(registry.get_import_path(kind, name))
    if not (issubclass(component, base) if isinstance(component, type) else isinstance(component, base)):
        raise InputError(f"{kind} {name}: expected a confssl.{base.__name__}, not {component!r}.")
    return component


def _format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _to_serialisable(value: Any) -> Any:
    """Convert NumPy scalars and arrays to Python types, and reject what run.json cannot store."""
    if hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    if isinstance(value, dict) and "class" in value and (ignored := value.keys() & {"sweep", "inputs"}):
        raise ValueError(f"{min(ignored)} belongs to the outer estimator, whose sweep takes names such as inner__C.")
    if not isinstance(value, str | int | float | None | list | tuple | dict | set | date | time | PurePath):
        raise ValueError(f"a run cannot record {value!r}. Give an estimator as a table with class and params.")
    return _map_items(_to_serialisable, value)


def _build_parameter(value: Any) -> Any:
    if isinstance(value, dict) and "class" in value:
        return EstimatorConfig.parse(value, "params").build()
    return _map_items(_build_parameter, value)


def _map_items(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to the items of a dictionary, list or tuple. Other values are returned unchanged."""
    if isinstance(value, dict):
        return {key: function(item) for key, item in value.items()}
    return type(value)(map(function, value)) if type(value) in (list, tuple) else value


def _iter_nested(value: Any) -> Iterator[Any]:
    """Yield `value` and, recursively, its items."""
    yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ():
        yield from _iter_nested(item)
