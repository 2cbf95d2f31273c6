"""The 341-cell grid and the history model, on simulated jobs and on RICC."""

from functools import cache
from pathlib import Path

import lightgbm  # noqa: F401 (the imports are not timed)

import confssl.models.jobs.tree_growth  # noqa: F401
from confssl.config.dataset import DatasetConfig
from confssl.config.loader import load_matrix
from confssl.core.cells import Outcome
from confssl.core.steps import DataStep, Step
from confssl.data.loading import load_dataset
from confssl.data.simulated_jobs import simulate_jobs
from confssl.studies.planning import create_steps, plan_run

from .common import TimedBenchmark, find_dataset


@cache
def _plan_steps(model: str, path: str) -> tuple[object, list[Step]]:
    study = {"datasets": ["jobs"], "target": "run_time", "models": [model]}
    plan = plan_run(load_matrix({"datasets": {"jobs": {"path": path}}, "demand": study}))
    return load_dataset("jobs", path, DatasetConfig(path=path)), create_steps(
        plan, [c for c in plan.cells if c.model == model]
    )


class Demand(TimedBenchmark):
    params = (["tree", "history"], ["simulated", "ricc"])
    param_names = ("model", "jobs")

    def setup_cache(self) -> None:
        for model, jobs in {"tree": 40_000, "history": 5000}.items():
            Path(f"{model}.swf").write_text(simulate_jobs(jobs))

    def setup(self, model: str, jobs: str) -> None:
        self.trace, self.steps = _plan_steps(model, f"{model}.swf" if jobs == "simulated" else find_dataset(jobs))

    def _compute_outcomes(self) -> list[Outcome]:
        """Compute the steps in this process, from the loaded trace."""

        @cache
        def compute_step(step: Step) -> object:
            return self.trace if isinstance(step, DataStep) else step.work(*map(compute_step, step.needs))

        return [outcome for step in self.steps for outcome in compute_step(step)]

    def time_fit_and_score(self, *_: object) -> None:
        self._compute_outcomes()

    def track_mae(self, *_: object) -> float:
        """Return the test MAE of the cell with the lowest validation MAE."""
        cells = [outcome.values for outcome in self._compute_outcomes() if "mae" in outcome.values]
        return min(cells, key=lambda cell: cell.get("selection_mae", 0))["mae"]

    def track_advice_pinball_loss(self, *_: object) -> float:
        return self._compute_outcomes()[0].detail["advice"][0]["pinball"]

    track_advice_pinball_loss.params = (["history"], params[1])
    track_mae.unit = track_advice_pinball_loss.unit = "seconds of run time"
