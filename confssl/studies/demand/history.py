"""The steps of the history model: its features, its fits, and its cell with the replay of its advice."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import pandas as pd

from confssl.core.cells import Cell, Outcome
from confssl.core.metrics import Metric
from confssl.core.protocols import Model
from confssl.core.steps import Step, Timed, time_call
from confssl.core.trace import SLICE, TARGETS, Trace, compute_quantile, mask_unset, merge_value_counts
from confssl.data.jobs.fields import select_post_submission_fields
from confssl.data.jobs.split import ShardSplit, SplitSummary
from confssl.models.ensemble.nodes import BoostedTrees
from confssl.models.jobs.advice import LimitHistory
from confssl.models.jobs.events import MIN_LIMIT_INCREASE, KillRule
from confssl.models.jobs.features import MONOTONIC_FIELDS, HistoryEncoding, JobEncoding
from confssl.models.jobs.history import ADVISOR_MEMBERS, Advisor, HistoryRegressor
from confssl.studies.demand.config import TREE, DemandSpec
from confssl.studies.demand.tasks import ShardPredictions, SharedSplit, score_predictions, sum_seconds

MAX_TRAINING_JOBS = 60_000
"""Jobs arrive in bursts of near duplicates, so a larger sample adds little. All jobs still count as history."""
MAX_VALIDATION_JOBS = 100_000
"""The approximate limit on the jobs on which the number of rounds is selected."""
_RANDOM_CHUNK_SIZE = 1 << 22


@dataclass(frozen=True)
class Examples:
    """The features and targets of the sampled jobs, in submission order."""

    x: pd.DataFrame
    jobs: pd.DataFrame
    """`position`, `target`, and a mask for each use: `regressor`, `advisor` and `validation`."""

    def get_xy(self, use: str) -> tuple[pd.DataFrame, np.ndarray]:
        """Return the features and targets for one use."""
        mask = self.jobs[use].to_numpy()
        return self.x[mask], self.jobs["target"].to_numpy()[mask]

    def get_validation_xy(self) -> tuple[pd.DataFrame, np.ndarray] | None:
        """Return the validation set, which only an allocation needs, as its first guess is mostly exact."""
        return self.get_xy("validation") if self.jobs["validation"].any() else None


@dataclass(frozen=True)
class ShardFeatures:
    """The history features of one shard."""

    examples: Examples
    held_out: pd.DataFrame

    @classmethod
    def compute(
        cls, trace: Trace, split: ShardSplit, summary: SplitSummary, encoding: HistoryEncoding, sample: np.ndarray
    ) -> Self:
        """Compute the features of the training jobs at the positions in `sample`, and of all held-out jobs."""
        training = split.training[np.isin(trace.positions[split.training], sample)]
        x = encoding.transform(trace, np.append(training, split.held_out))
        rows = np.append(training, split.validation)
        positions, is_training = trace.positions[rows], np.arange(len(rows)) < len(training)
        rate = MAX_VALIDATION_JOBS / max(summary.sizes["validation"], 1)
        is_validation = ~is_training & (pd.util.hash_array(positions) / 2.0**64 <= rate)
        uses = {
            "regressor": is_training,
            # The advisor selects nothing, so it also trains on the validation set, which is the most recent.
            "advisor": np.isin(positions, sample),
            "validation": is_validation & TARGETS[encoding.target].is_allocation,
        }
        jobs = pd.DataFrame({"position": positions, "target": trace[encoding.target][rows], **uses})
        is_used = uses["advisor"] | uses["validation"]
        return cls(Examples(x[: len(rows)][is_used], jobs[is_used]), x[len(training) :])

    def __sizeof__(self) -> int:
        return int(self.examples.x.memory_usage().sum() + self.held_out.memory_usage().sum())


class HistorySteps:
    """The steps that the study scores and `fit` saves. Get them with `shared.get_or_build(HistorySteps)`."""

    def __init__(self, shared: SharedSplit) -> None:
        self._shared, quantile, seed = shared, shared.spec.quantile, shared.seed
        outcome_counts = shared.each("history", _count_outcomes)
        self.kill_rule = shared.step("history", partial(_infer_kill_rule, shared.spec.target), *outcome_counts)
        self.encoding = shared.step("history", _create_encoding, shared.summary, shared.encoding, self.kill_rule)
        sample = shared.step("history", partial(_sample_positions, seed), shared.summary)
        # The results of the remaining steps are timed.
        self.features = shared.each("history_features", ShardFeatures.compute, shared.summary, self.encoding, sample)
        shard_examples = (shared.step("history", _get_examples, features) for features in self.features)
        self.examples = shared.step("history", _concatenate_examples, *shard_examples)
        self.regressor = shared.step("history_fit", partial(_fit_regressor, seed), self.examples)
        fits = (partial(_fit_advisor_member, quantile, seed, name) for name in ADVISOR_MEMBERS)
        members = (shared.step("history_fit", fit, self.examples) for fit in fits)
        self.advisor = shared.step("history", partial(_assemble_advisor, quantile), self.examples, *members)

    def build_scoring_step(self, with_advice: bool, cells: Sequence[Cell] = ()) -> Step:
        """Return the step that scores the model and, `with_advice`, replays its advice."""
        shared, quantile, fits = self._shared, self._shared.spec.quantile, [self.examples, self.regressor]
        needs: list[Step | list[Step]] = [self.encoding, self.features, self.regressor]
        if with_advice:
            counts = shared.each("history", count_earlier_targets)
            replay = shared.step("history", partial(Replay.create, quantile), shared.summary, self.kill_rule, *counts)
            needs += [self.advisor, replay]
            fits.append(self.advisor)
        shards = shared.each("history_predict", _predict_shard, *needs)
        fit_seconds = shared.step("history", sum_seconds, *fits)
        score = partial(_score_shards, shared.metrics, quantile)
        return shared.step("history", score, fit_seconds, *shards, cells=cells)


class History(Model[DemandSpec]):
    """Corrects a first guess from similar earlier jobs, and advises a request."""

    rivals = (TREE,)

    def settings(self, spec: DemandSpec) -> object:
        return spec.split_settings, spec.quantile

    def steps(self, shared: SharedSplit, cells: Sequence[Cell]) -> Iterator[Step]:
        with_advice = not TARGETS[shared.spec.target].is_allocation
        yield shared.get_or_build(HistorySteps).build_scoring_step(with_advice, cells)


def _count_outcomes(trace: Trace, split: ShardSplit) -> pd.Series | None:
    return KillRule.count_outcomes(trace, split.fields.target, split.training)


def _infer_kill_rule(target: str, *shards: Timed[pd.Series | None]) -> KillRule:
    return KillRule.from_counts(target, *(shard.value for shard in shards))


def _create_encoding(summary: SplitSummary, encoding: Timed[JobEncoding], kill_rule: KillRule) -> HistoryEncoding:
    fields, request_field = summary.fields, TARGETS[summary.fields.target].request_field
    # Job ids and submission times only increase, so what is learnt from them does not apply to later jobs.
    excluded = {*select_post_submission_fields(fields.features), *MONOTONIC_FIELDS}
    field_encoding = encoding.value.select_fields(set(fields.features) - excluded)
    is_hidden = request_field in fields.hidden
    return HistoryEncoding(
        fields.target,
        list(field_encoding.fill_values),
        None if is_hidden else request_field,
        field_encoding,
        summary.median,
        "wait_time" in summary.training_fields,
        KillRule(fields.target) if is_hidden else kill_rule,
    )


def _sample_positions(seed: int, summary: SplitSummary) -> np.ndarray:
    """Sample the positions before the test set, at a rate that gives about `MAX_TRAINING_JOBS` training jobs."""
    rng, stop = np.random.default_rng(seed), summary.boundaries.test
    sizes = (min(_RANDOM_CHUNK_SIZE, stop - start) for start in range(0, stop, _RANDOM_CHUNK_SIZE))
    return np.flatnonzero(
        np.hstack([rng.random(size) < MAX_TRAINING_JOBS / summary.sizes["training"] for size in sizes])
    )


def _get_examples(features: Timed[ShardFeatures]) -> Timed[Examples]:
    return Timed(features.value.examples, features.seconds)


def _concatenate_examples(*shards: Timed[Examples]) -> Timed[Examples]:
    jobs = pd.concat([shard.value.jobs for shard in shards], ignore_index=True).sort_values("position")
    x = pd.concat([shard.value.x for shard in shards], ignore_index=True).take(jobs.index)
    return Timed(Examples(x.reset_index(drop=True), jobs.reset_index(drop=True)), sum_seconds(*shards))


def _fit_regressor(seed: int, examples: Timed[Examples]) -> Timed[HistoryRegressor]:
    x, y = examples.value.get_xy("regressor")
    return time_call(HistoryRegressor.fit, x, y, seed, examples.value.get_validation_xy())


def _fit_advisor_member(quantile: float, seed: int, name: str, examples: Timed[Examples]) -> Timed[BoostedTrees]:
    return time_call(Advisor.fit_member, *examples.value.get_xy("advisor"), quantile, seed, name)


def _assemble_advisor(quantile: float, examples: Timed[Examples], *members: Timed[BoostedTrees]) -> Timed[Advisor]:
    advisor = Advisor.from_members(*examples.value.get_xy("advisor"), quantile, *(member.value for member in members))
    return Timed(advisor, sum_seconds(*members))


def _predict_shard(
    trace: Trace,
    split: ShardSplit,
    encoding: HistoryEncoding,
    features: Timed[ShardFeatures],
    regressor: Timed[HistoryRegressor],
    advisor: Timed[Advisor] | None = None,
    replay: Replay | None = None,
) -> tuple[ShardPredictions, pd.DataFrame | None]:
    x, test = features.value.held_out, slice(len(split.validation), None)
    history = LimitHistory.compute(encoding, trace, split.held_out)
    predicted = history.adjust_predictions(regressor.value.predict(x))
    predictions = ShardPredictions.create(trace, split, predicted)
    if not (advisor and replay):
        return predictions, None
    estimates = np.full(len(x), np.nan)
    estimates[test] = advisor.value.predict(x[test])
    advice, _ = history.advise_requests(estimates, predicted, replay.quantile)
    return predictions, replay.tabulate_jobs(trace, split, advice[test])


def _score_shards(
    metrics: Sequence[Metric],
    quantile: float,
    fit_seconds: float,
    *shards: Timed[tuple[ShardPredictions, pd.DataFrame | None]],
) -> list[Outcome]:
    outcome = score_predictions(metrics, [shard.value[0] for shard in shards], fit_seconds + sum_seconds(*shards))
    replays = [shard.value[1] for shard in shards if shard.value[1] is not None]
    advice = {"advice": list(score_replay(replays, quantile))} if replays else {}
    return [replace(outcome, detail={**(outcome.detail or {}), **advice})]


def count_earlier_targets(trace: Trace, split: ShardSplit) -> tuple[pd.Series, pd.Series]:
    """Count the targets before the test set: of all jobs by value, and of sliced users' jobs by user and value."""
    rows = split.before_test
    jobs = pd.DataFrame({"user": trace.jobs["user"].array.take(rows), "target": trace[split.fields.target][rows]})
    return jobs["target"].value_counts(sort=False), jobs[_is_sliced(trace)[rows]].groupby(["user", "target"]).size()


@dataclass(frozen=True)
class Replay:
    """What the replay learns from the jobs before the test set."""

    quantile: float
    processor: str
    kill_rule: KillRule
    overall_quantile: float
    sliced_user_quantiles: pd.Series
    """The quantiles of the users whose jobs are spread over several shards."""

    @classmethod
    def create(
        cls, quantile: float, summary: SplitSummary, kill_rule: KillRule, *shards: Timed[tuple[pd.Series, pd.Series]]
    ) -> Self:
        """Merge the results of `count_earlier_targets`."""
        overall, by_user = (merge_value_counts(shard.value[index] for shard in shards) for index in (0, 1))
        quantiles = {user: compute_quantile(counts.droplevel(0), quantile) for user, counts in by_user.groupby("user")}
        return cls(quantile, summary.processor, kill_rule, compute_quantile(overall, quantile), pd.Series(quantiles))

    def tabulate_jobs(self, trace: Trace, split: ShardSplit, advice: np.ndarray) -> pd.DataFrame:
        """Return, by position, each test job's usage and the amount that each source would have reserved."""
        target, test, users = split.fields.target, split.test, trace.jobs["user"]
        # A request that is hidden from the models still determines whether its job was killed.
        used, limits = trace[target], mask_unset(trace[TARGETS[target].request_field])
        received = np.fmax.reduce([used, limits, trace.get_allocations(target)])
        earlier_targets = pd.Series(used, users.index).take(split.before_test).groupby(users)
        shard_quantiles, sliced_quantiles = (
            quantiles.reindex(users.take(test)).to_numpy(float)
            for quantiles in (earlier_targets.quantile(self.quantile), self.sliced_user_quantiles)
        )
        user_quantiles = np.where(_is_sliced(trace)[test], sliced_quantiles, shard_quantiles)
        columns = {
            "used": used[test],
            "kill_limit": np.where(self.kill_rule.find_killed(trace, limits), received, np.nan)[test],
            "weight": trace.get_job_weights(target, self.processor)[test],
            "advice": advice,
            "user_quantile": np.nan_to_num(user_quantiles, nan=self.overall_quantile),
            "request": trace.get_requests(target, split.fields.hidden)[test],
        }
        return pd.DataFrame(columns, trace.positions[test])


def score_replay(shards: Sequence[pd.DataFrame], quantile: float) -> Iterator[dict[str, str | float | None]]:
    """Score the advice, each user's quantile capped at the request, and the request, from `tabulate_jobs`."""
    jobs = pd.concat(shards).sort_index(kind="stable")
    weights = jobs["weight"].fillna(jobs["weight"].median() if jobs["weight"].notna().any() else 1)
    sources = {
        "history's advice": jobs["advice"],
        "the user's own quantile": np.fmin(jobs["user_quantile"], jobs["request"]),
    }
    if jobs["request"].notna().any():
        sources["the user's request"] = jobs["request"].fillna(jobs["user_quantile"])
    # The need of a killed job is unknown, so no amount covers it and it has no pinball loss.
    is_known = jobs["kill_limit"].isna()
    for source, reserved in sources.items():
        is_covered, shortfalls = is_known & (jobs["used"] <= reserved), (jobs["used"] - reserved)[is_known].to_numpy()
        losses = np.maximum(quantile * shortfalls, (quantile - 1) * shortfalls)
        yield {
            "source": source,
            "jobs": len(jobs),
            "covered": float(is_covered.mean()),
            "overruns": int(np.sum(~is_covered)),
            "killed": int(np.sum(~is_known)),
            "killed_given_more": int(np.sum(reserved >= MIN_LIMIT_INCREASE * jobs["kill_limit"])),
            "reserved": float((reserved * weights).to_numpy().sum()),
            "pinball": float(losses.mean()) if is_known.any() else None,
        }


def _is_sliced(trace: Trace) -> np.ndarray:
    return trace[SLICE] > 0 if SLICE in trace.jobs else np.zeros(len(trace), dtype=bool)
