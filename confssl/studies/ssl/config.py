"""The keys of `[ssl]`, with their defaults and limits."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from confssl.config.schema import Distinct, Names, Proportion, Repeats, ScalarOrList, StudySpec
from confssl.core import registry

POOL_CELL = "pool"
"""The name of the unscored cell that describes the pseudo-labels."""
_PREFERRED_SETTING = {"confidence": 0.95, "fraction": 0.9}


def _validate_sample_size(value: float) -> float:
    if not (0 < value < 1 or (value >= 2 and value.is_integer())):
        raise ValueError(f"give a number of configurations, or a fraction between 0 and 1, not {value:g}.")
    return value


_SampleSize = Annotated[float, Field(strict=True), AfterValidator(_validate_sample_size)]
_Confidence = Annotated[float, Field(ge=0, le=1, strict=True)]


class SslConfig(StudySpec):
    models: Annotated[Names, Distinct] = Field(default_factory=lambda: registry.list_names("ssl model"))
    repeats: Repeats = 5
    task: Literal["classification", "regression"] = "classification"
    classes: Annotated[int, Field(ge=2, le=100, strict=True)] = 4
    labelled: Annotated[tuple[_SampleSize, ...], ScalarOrList, Distinct] = (0.8,)
    confidence: Annotated[tuple[_Confidence, ...], ScalarOrList, Distinct] = (0.90, 0.95, 0.99)
    fraction: Annotated[tuple[Proportion, ...], ScalarOrList, Distinct] = (0.70, 0.80, 0.90, 0.95)
    labeller: Literal["guided", "graph"] = "guided"
    learner: str | None = None
    pseudo_weight: Proportion | None = None

    @property
    def class_count(self) -> int | None:
        """The number of classes, or None for regression."""
        return self.classes if self.task == "classification" else None

    @property
    def primary_setting(self) -> dict[str, float]:
        """The confidence and fraction on which claims are based. They depend on the matrix alone, never on a score."""
        return {
            axis: min(sorted(getattr(self, axis)), key=lambda value: round(abs(value - preferred), 9))
            for axis, preferred in _PREFERRED_SETTING.items()
        }
