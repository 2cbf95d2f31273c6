"""The regression tree's grid, whose cells are all scored from one deep tree that the workers grow together.

The nodes with more than `exact_rows` training jobs form the root tree, which is grown from histograms. The jobs are
then shuffled by their leaf in it, and the subtree below each leaf is grown in one task.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
import pandas as pd

from confssl.core.cells import Cell, Coordinates, Outcome, Predictions
from confssl.core.metrics import MAE, Metric, compute_scores
from confssl.core.protocols import Model
from confssl.core.steps import Step, Timed, time_call
from confssl.core.trace import POSITION
from confssl.data.jobs.split import SplitSummary
from confssl.data.jobs.trace import DESTINATION, shuffle_partitions
from confssl.models.jobs.deep_tree import DeepTree, NodeErrors, SelectedTree, Setting
from confssl.models.jobs.features import JobEncoding
from confssl.studies.demand.config import TREE, DemandSpec, select_tree_setting
from confssl.studies.demand.tasks import TARGET, SharedSplit, concatenate_predictions, downsample_series, sum_seconds

# The client only plans the steps, and so does not have to load Numba.
lazy from confssl.models.jobs.tree_growth import Block, RootTree, grow_tree

MAX_ROOT_DEPTH = 30
"""The number of levels that the task graph provides for the root tree. Deeper nodes are grown in one task."""
SHARDS_PER_BLOCK = 3
"""Every level needs three tasks per block, so blocks are larger than shards."""
_LEAF = "_leaf"
type Scores = dict[Setting, dict[str, float | None]]


class Tree(Model[DemandSpec]):
    """One cell for each depth and gain."""

    def variants(self, spec: DemandSpec) -> list[Coordinates]:
        return [{"max_depth": depth, spec.gain_axis: gain} for depth, gain in spec.grid]

    def declared(self, spec: DemandSpec) -> None:
        """Return None, as the validation set selects among the cells."""

    def details(self, spec: DemandSpec) -> list[Model[DemandSpec]]:
        return [SelectedTreeDetail()]

    def settings(self, spec: DemandSpec) -> object:
        return spec.split_settings, spec.refit

    def inputs(self, spec: DemandSpec) -> object:
        return spec.exact_rows

    def steps(self, shared: SharedSplit, cells: Sequence[Cell]) -> Iterator[Step]:
        spec = shared.spec
        settings = [(int(cell.coordinates["max_depth"]), float(cell.coordinates[spec.gain_axis])) for cell in cells]
        if spec.refit:
            for cell, setting in zip(cells, settings, strict=True):
                yield TreeSteps(shared, [setting]).build_outcome_step([setting], [cell])
        else:
            yield shared.get_or_build(TreeSteps).build_outcome_step(settings, cells)


class SelectedTreeDetail(Model[DemandSpec]):
    """Stores the test predictions of the selected tree."""

    name, scored = TREE, False

    def declared(self, spec: DemandSpec) -> Coordinates:
        return {}

    def settings(self, spec: DemandSpec) -> object:
        return spec.split_settings

    def inputs(self, spec: DemandSpec) -> object:
        return spec.exact_rows, spec.gain_axis, spec.grid

    def steps(self, shared: SharedSplit, cells: Sequence[Cell]) -> Iterator[Step]:
        tree = shared.get_or_build(TreeSteps)
        predictions = (shared.step(TREE, _predict_selected, tree.scores, branches) for branches in tree.branches)
        yield shared.step(TREE, _describe_selected, *predictions, cells=cells)


@dataclass(frozen=True)
class _Plan:
    """The inputs that all steps of one tree share."""

    summary: SplitSummary
    encoding: JobEncoding
    metrics: Sequence[Metric]
    settings: dict[Setting, Setting]
    """Maps each setting of the matrix to the one with its gain in the target's squared unit."""
    max_depth: int
    exact_rows: int
    keep_subtrees: bool


@dataclass(frozen=True)
class _Branch:
    """The subtree below one leaf of the root tree, with its errors under each setting."""

    leaf: int
    totals: np.ndarray
    """`NodeErrors.sum_by_setting` of the validation MAE, and then of each per-row test metric."""
    test_tree: DeepTree
    """The nodes, from the root down, that its test jobs reach."""
    test_x: pd.DataFrame
    test_labels: pd.DataFrame
    subtree: DeepTree | None

    def __sizeof__(self) -> int:
        trees = (tree.__sizeof__() for tree in (self.test_tree, self.subtree) if tree)
        return int(self.test_x.memory_usage().sum() + self.test_labels.memory_usage().sum() + sum(trees))

    def predict_test(self, setting: Setting) -> Predictions:
        positions, truth = self.test_labels[POSITION].to_numpy(int), self.test_labels[TARGET].to_numpy(float)
        return Predictions(positions, truth, self.test_tree.predict(self.test_x, setting))


class TreeSteps:
    """The steps that grow one tree and score `grid`, by default the matrix's. A saved model needs `keep_subtrees`."""

    def __init__(self, shared: SharedSplit, grid: Sequence[Setting] = (), keep_subtrees: bool = False) -> None:
        self._shared, self._is_refit, grid = shared, bool(grid), grid or shared.spec.grid
        create_plan = partial(_create_plan, shared.spec, shared.metrics, grid, keep_subtrees)
        self._plan = plan = shared.step(TREE, create_plan, shared.summary, shared.encoding)
        shards = shared.encode_jobs(TREE, "all_rows")
        block_count = ceil(len(shards) / SHARDS_PER_BLOCK)
        blocks = [self._add_step(_concatenate_jobs, shards[index::block_count]) for index in range(block_count)]
        level_count = min(max(depth for depth, _ in grid), MAX_ROOT_DEPTH)
        if block_count == 1:
            grown = shared.step(TREE, partial(_grow_root_locally, level_count), plan, *blocks)
            self._root, *leaves = (shared.step(TREE, itemgetter(index), grown) for index in (0, 1))
        else:
            self._root, *leaves = _grow_root(self._add_step, level_count, plan, blocks)
        label, pairs = partial(_label_jobs, len(shards)), zip(blocks, leaves, strict=True)
        labelled = [self._add_step(label, [block_leaves], plan, self._root, block) for block, block_leaves in pairs]
        partitions: Sequence[Any] = labelled
        if block_count > 1:
            frames = [shared.step(TREE, attrgetter("value"), step) for step in labelled]
            partitions = shuffle_partitions(frames, shared.get_encoded_meta().assign(**{_LEAF: 0}), len(shards))
        # Dask estimates durations by task name, and does not steal tasks that it expects to be short.
        grow = partial(_call_timed, _grow_branches, 0)
        self.branches = [shared.step("tree_fit", grow, plan, self._root, jobs) for jobs in partitions]
        totals = [self._add_step(_get_totals, [branches]) for branches in self.branches]
        totals += [self._add_step(_discard_result, [step]) for step in (self._root, *labelled)]
        self.scores = self._add_step(_score_grid, totals, plan)
        if not all(metric.per_row for metric in shared.metrics):
            self.scores = shared.step(TREE, _add_aggregate_metrics, plan, self.scores, *self.branches)

    def build_outcome_step(self, settings: Sequence[Setting], cells: Sequence[Cell] = ()) -> Step:
        """Return the step whose result is the outcome of each of `settings`."""
        work = partial(_create_outcomes, settings, self._is_refit)
        return self._shared.step(TREE, work, self._plan, self.scores, self._shared.encoding, cells=cells)

    def build_model_step(self, scores: Step) -> Step:
        """Return the step whose result is the `SelectedTree` with the lowest validation error in `scores`."""
        return self._shared.step(TREE, _assemble_selected_tree, self._plan, scores, self._root, *self.branches)

    def _add_step(self, work: Callable[..., Any], carried: Sequence[Step], *needs: Any) -> Step:
        return self._shared.step(TREE, partial(_call_timed, work, len(carried)), *carried, *needs)


def select_setting(scores: Scores) -> Setting:
    """Return the setting with the lowest validation error."""
    return select_tree_setting({setting: values["selection_mae"] or 0.0 for setting, values in scores.items()})


def _call_timed(work: Callable[..., Any], carried_count: int, *inputs: Any) -> Timed[Any]:
    """Call `work` on the values of `inputs`, with the first `carried_count` of them last, and add those ones' times.

    Every timed result is carried by exactly one step, so the last step's time is the total.
    """
    values = [item.value if isinstance(item, Timed) else item for item in inputs]
    result = time_call(work, *values[carried_count:], *values[:carried_count])
    return Timed(result.value, sum_seconds(result, *inputs[:carried_count]))


def _create_plan(
    spec: DemandSpec,
    metrics: Sequence[Metric],
    grid: Sequence[Setting],
    keep_subtrees: bool,
    summary: SplitSummary,
    encoding: Timed[JobEncoding],
) -> _Plan:
    settings = {
        (depth, gain): (depth, float(f"{gain * summary.variance:.3g}") if spec.gains_are_relative else gain)
        for depth, gain in grid
    }
    max_depth = max(depth for depth, _ in grid)
    return _Plan(summary, encoding.value, metrics, settings, max_depth, spec.exact_rows, keep_subtrees)


def _concatenate_jobs(*shards: pd.DataFrame) -> pd.DataFrame:
    return pd.concat(shards, ignore_index=True)


def _grow_root(call: Callable[..., Any], level_count: int, plan: Any, blocks: Sequence[Any]) -> list[Any]:
    """Return the root tree, then each block's leaves. `call(work, carried, *needs)` adds a step, or runs it at once."""
    root = call(_create_root, [call(_compute_ranges, [block], plan) for block in blocks], plan)
    leaves = [call(partial(_call_on_block, "route_rows"), [], plan, root, block) for block in blocks]
    for _ in range(level_count):
        for scan, reduce in (("compute_histogram", "select_bins"), ("count_values", "split_nodes")):
            pairs = zip(blocks, leaves, strict=True)
            results = [call(partial(_call_on_block, scan), [], plan, root, *pair) for pair in pairs]
            root = call(partial(_call_method, reduce), [root, *results])
        pairs = zip(blocks, leaves, strict=True)
        leaves = [call(partial(_call_on_block, "route_rows"), [old], plan, root, block) for block, old in pairs]
    return [root, *leaves]


def _grow_root_locally(level_count: int, plan: _Plan, block: Timed[pd.DataFrame]) -> list[Any]:
    """Run the steps of `_grow_root` in one task, as most of them have nothing to do for a small trace."""

    def call(work: Callable[..., Any], carried: Sequence[Any], *needs: Any) -> Timed[Any]:
        return _call_timed(work, len(carried), *carried, *needs)

    return _grow_root(call, level_count if plan.summary.sizes["training"] > plan.exact_rows else 0, plan, [block])


def _create_block(plan: _Plan, jobs: pd.DataFrame) -> Block:
    columns = [np.ascontiguousarray(jobs[name]) for name in plan.encoding.feature_names]
    return Block(columns, jobs[TARGET].to_numpy(), jobs[POSITION].to_numpy() < plan.summary.boundaries.validation)


def _compute_ranges(plan: _Plan, jobs: pd.DataFrame) -> np.ndarray:
    return _create_block(plan, jobs).compute_ranges()


def _create_root(plan: _Plan, *ranges: np.ndarray) -> RootTree:
    summary, row_count = plan.summary, plan.summary.sizes["training"]
    return RootTree.create(row_count, summary.mean, summary.maximum, plan.exact_rows, plan.max_depth, *ranges)


def _call_on_block(method: str, plan: _Plan, root: RootTree, jobs: pd.DataFrame, *leaves: np.ndarray) -> Any:
    return getattr(root, method)(_create_block(plan, jobs), *leaves)


def _call_method(method: str, root: RootTree, *results: Any) -> RootTree:
    return getattr(root, method)(*results)


def _label_jobs(
    partition_count: int, plan: _Plan, root: RootTree, jobs: pd.DataFrame, leaves: np.ndarray
) -> pd.DataFrame:
    """Add each job's leaf, and drop the training jobs of the leaves that get no subtree."""
    is_held_out = jobs[POSITION].to_numpy() >= plan.summary.boundaries.validation
    jobs = jobs.assign(**{_LEAF: leaves, DESTINATION: leaves % partition_count})
    return jobs[is_held_out | root.find_growing_leaves()[leaves]]


def _grow_branches(plan: _Plan, root: RootTree, jobs: pd.DataFrame) -> list[_Branch]:
    tree, positions, boundaries = root.to_deep_tree(), jobs[POSITION].to_numpy(), plan.summary.boundaries
    branches = []
    for leaf, rows in jobs.groupby(_LEAF).indices.items():
        # A tree often splits on time, and then no later job reaches many of its branches.
        if plan.keep_subtrees or positions[rows].max() >= boundaries.validation:
            rows = rows[np.argsort(positions[rows], kind="stable")]
            sets = np.split(rows, np.searchsorted(positions[rows], [boundaries.validation, boundaries.test]))
            branches.append(_grow_branch(plan, tree, int(leaf), *map(jobs.take, sets)))
    return branches


def _grow_branch(
    plan: _Plan, tree: DeepTree, leaf: int, training: pd.DataFrame, validation: pd.DataFrame, test: pd.DataFrame
) -> _Branch:
    features, settings, subtree = plan.encoding.feature_names, list(plan.settings.values()), None
    if len(training):
        columns = [training[name].to_numpy() for name in features]
        subtree = grow_tree(columns, training[TARGET].to_numpy(), plan.max_depth - int(tree.depth[leaf]))
        tree = tree.attach_subtrees({leaf: subtree})
    validation_errors = NodeErrors(tree, [MAE], validation[features], validation[TARGET].to_numpy(float))
    metrics = [metric for metric in plan.metrics if metric.per_row]
    test_errors = NodeErrors(tree, metrics, test[features], test[TARGET].to_numpy(float))
    totals = np.hstack([validation_errors.sum_by_setting(settings), test_errors.sum_by_setting(settings)])
    test_tree, kept_subtree = tree.select_nodes(test_errors.is_visited), subtree if plan.keep_subtrees else None
    return _Branch(leaf, totals, test_tree, test[features], test[[POSITION, TARGET]], kept_subtree)


def _get_totals(branches: list[_Branch]) -> dict[int, np.ndarray]:
    return {branch.leaf: branch.totals for branch in branches}


def _discard_result(_result: object) -> dict[int, np.ndarray]:
    """Return no totals, so that only the time of a step reaches `_score_grid`."""
    return {}


def _score_grid(plan: _Plan, *partitions: dict[int, np.ndarray]) -> Scores:
    by_leaf = {leaf: totals for partition in partitions for leaf, totals in partition.items()}
    totals = np.sum([by_leaf[leaf] for leaf in sorted(by_leaf)], axis=0)
    names = ["selection_mae", *(metric.name for metric in plan.metrics if metric.per_row)]
    return {
        setting: {name: total / count if count else None for name, (total, count) in zip(names, row, strict=True)}
        for setting, row in zip(plan.settings.values(), totals.tolist(), strict=True)
    }


def _add_aggregate_metrics(plan: _Plan, scores: Timed[Scores], *partitions: Timed[list[_Branch]]) -> Timed[Scores]:
    """Add the metrics that are not means over rows, and so need all of a tree's predictions in one task."""
    metrics, results = [metric for metric in plan.metrics if not metric.per_row], {}
    branches = [branch for partition in partitions for branch in partition.value]
    for setting, values in scores.value.items():
        test = concatenate_predictions([branch.predict_test(setting) for branch in branches])
        results[setting] = values | compute_scores(metrics, test.truth, test.predicted)
    return replace(scores, value=results)


def _create_outcomes(
    settings: Sequence[Setting], is_refit: bool, plan: _Plan, scores: Timed[Scores], encoding: Timed[JobEncoding]
) -> list[Outcome]:
    sizes = {"train_rows": plan.summary.sizes["training"], "test_rows": plan.summary.sizes["test"]}
    seconds = sum_seconds(scores, encoding)
    times = (seconds, 0.0) if is_refit else (0.0, seconds)
    resolved = (plan.settings[setting] for setting in settings)
    return [Outcome({**scores.value[setting], "min_info_gain": setting[1], **sizes}, *times) for setting in resolved]


def _predict_selected(scores: Timed[Scores], branches: Timed[list[_Branch]]) -> list[Predictions]:
    return [branch.predict_test(select_setting(scores.value)) for branch in branches.value]


def _describe_selected(*partitions: list[Predictions]) -> list[Outcome]:
    predictions = concatenate_predictions([branch for partition in partitions for branch in partition])
    return [Outcome(predictions=predictions, detail={"series": downsample_series(predictions.predicted)})]


def _assemble_selected_tree(
    plan: _Plan, scores: Timed[Scores], root: Timed[RootTree], *partitions: Timed[list[_Branch]]
) -> SelectedTree:
    branches = sorted((branch for partition in partitions for branch in partition.value), key=attrgetter("leaf"))
    subtrees = {branch.leaf: branch.subtree for branch in branches if branch.subtree}
    tree = root.value.to_deep_tree().attach_subtrees(subtrees)
    return SelectedTree(plan.encoding, tree.prune(*select_setting(scores.value)))
