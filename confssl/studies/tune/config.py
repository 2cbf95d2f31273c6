"""The keys of `[tune]`, with their defaults and limits, and its metric."""

from typing import Annotated

from pydantic import Field, field_validator

from confssl.config.schema import Distinct, Names, Repeats, StudySpec
from confssl.core.metrics import Metric

REGRET = Metric("regret", "regret", lambda _, measured: measured.min(), floor=0.001)
"""Its arguments are the regrets of all configurations, and of those that were measured."""


class TuneConfig(StudySpec):
    models: Annotated[Names, Distinct] = ("guided", "random")
    repeats: Repeats = 10
    budget: Annotated[int, Field(ge=1, le=10_000, strict=True)] = 30

    @field_validator("metrics")
    @classmethod
    def _reject_metrics(cls, metrics: tuple[str, ...]) -> tuple[str, ...]:
        if metrics:
            raise ValueError("a search makes no predictions for another metric to score. Remove this key.")
        return metrics

    @property
    def labelled(self) -> list[float]:
        """The numbers of measurements after which a search is scored."""
        return [float(count) for count in range(1, self.budget + 1)]
