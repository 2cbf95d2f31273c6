"""The keys of `[demand]`, with their defaults and limits, and the rule that selects a tree from the grid."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, Field, field_validator

from confssl.config.schema import ConfigModel, Distinct, Names, Proportion, ScalarOrList, StudySpec, deduplicate
from confssl.core import registry
from confssl.core.errors import suggest_choice
from confssl.core.trace import DECLARED_PREFIX, TARGETS
from confssl.data.jobs.fields import JOB_FIELDS

TREE = "tree"
RULES = ("median", "request", "user-last")
TUNED, DEFAULT = "tuned tree", "default tree"
DEFAULT_TREE = (5, 0.0)
_PAPER_GAINS = tuple(step / 10 for step in range(11))
_RELATIVE_GAINS = (0.0, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3)

_Depth = Annotated[int, Field(ge=0, le=1000, strict=True)]
_Gain = Annotated[float, Field(ge=0, strict=True)]


def _validate_job_fields(names: tuple[str, ...]) -> tuple[str, ...]:
    for name in names:
        if name not in JOB_FIELDS and not name.startswith(DECLARED_PREFIX):
            raise ValueError(f"jobs have no field {name!r}. {suggest_choice(name, JOB_FIELDS)}")
    return names


class SplitSettings(ConfigModel):
    """The keys that say what is predicted, from which fields, and how the trace is split."""

    target: str = "allocated_cpus"
    features: str | tuple[str, ...] = "submit"
    hide: Annotated[Names, AfterValidator(_validate_job_fields)] = ()
    split: tuple[Proportion, Proportion, Proportion] = (0.8, 0.1, 0.1)
    drop_outliers: bool = False

    @field_validator("target")
    @classmethod
    def _validate_target(cls, target: str) -> str:
        if target not in TARGETS:
            raise ValueError(f"{target!r} cannot be predicted. {suggest_choice(target, TARGETS)}")
        return target

    @field_validator("features")
    @classmethod
    def _validate_features(cls, features: str | tuple[str, ...]) -> str | tuple[str, ...]:
        if not isinstance(features, str):
            return _validate_job_fields(deduplicate(features))
        if features not in ("submit", "all"):
            raise ValueError(f'expected "submit", "all" or a list of fields, but got {features!r}.')
        return features

    @field_validator("split")
    @classmethod
    def _validate_split(cls, split: tuple[float, float, float]) -> tuple[float, float, float]:
        if abs(sum(split) - 1) > 1e-6:
            raise ValueError(f"the training, validation and test proportions must add up to 1, not {sum(split):g}.")
        return split


class DemandSpec(SplitSettings, StudySpec):
    """The `[demand]` table of a matrix."""

    models: Annotated[Names, Distinct] = Field(default_factory=lambda: registry.list_names("demand model"))
    max_depth: Annotated[tuple[_Depth, ...], ScalarOrList, Distinct] = tuple(range(31))
    min_info_gain: Annotated[tuple[_Gain, ...], ScalarOrList, Distinct] | None = None
    exact_rows: Annotated[int, Field(ge=100, strict=True)] = 1_000_000
    refit: bool = False
    quantile: Annotated[float, Field(gt=0, lt=1)] = 0.95

    @property
    def gains_are_relative(self) -> bool:
        """Whether `gains` are fractions of the training variance. The paper's absolute gains suit only counts."""
        return self.min_info_gain is None and TARGETS[self.target].unit not in ("CPUs", "GPUs")

    @property
    def gain_axis(self) -> str:
        """The cell coordinate that holds `gains`."""
        return "relative_gain" if self.gains_are_relative else "min_info_gain"

    @property
    def gains(self) -> tuple[float, ...]:
        """The gains of the grid."""
        return self.min_info_gain or (_RELATIVE_GAINS if self.gains_are_relative else _PAPER_GAINS)

    @property
    def grid(self) -> list[tuple[int, float]]:
        """Every pair of a depth and a gain."""
        return [(depth, float(gain)) for depth in self.max_depth for gain in self.gains]

    @property
    def split_settings(self) -> dict[str, Any]:
        """The keys on which every cell depends."""
        return self.model_dump(include=set(SplitSettings.model_fields))


def select_tree_setting(errors: Mapping[tuple[int, float], float]) -> tuple[int, float]:
    """Return the (depth, gain) with the lowest error. Ties go to the smallest depth, and then to the largest gain."""
    lowest = min(errors.values())
    tied = (setting for setting, error in errors.items() if error <= lowest * (1 + 1e-12))
    return min(tied, key=lambda setting: (setting[0], -setting[1]))
