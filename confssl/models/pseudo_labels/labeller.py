"""Generates a pool of new configurations, labels them, and computes the confidence of each label."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.spatial import KDTree

from confssl.core.errors import InputError
from confssl.core.threads import limit_threads
from confssl.models.base import KnowledgeLike, Table, TableEstimator, fill_docstring
from confssl.models.ensemble.curves import fit_curves, select_interaction_columns
from confssl.models.guided import GuidedRegressor, refit_guided_model
from confssl.models.optimization.space import infer_space, perturb_configurations
from confssl.models.preprocessing.encoding import Encoding
from confssl.models.preprocessing.rows import EncodedRows, Predictor
from confssl.models.transfer.related_tables import Related

type Labeller = Literal["guided", "graph"]
_NEIGHBOUR_COUNT, _PROPAGATION_STEPS = 5, 30


@dataclass(frozen=True)
class Pool:
    """Pseudo-labelled configurations. `held_out` is the labeller's out-of-fold prediction for each labelled row."""

    configurations: pd.DataFrame
    values: np.ndarray
    confidence: np.ndarray
    held_out: np.ndarray


@fill_docstring
class PseudoLabeller(TableEstimator):
    """Generates a pool of new configurations and labels them. Its predictions are those of its labeller.

    Parameters
    ----------
    {pool_parameters}
    {common_parameters}

    Attributes
    ----------
    pool_ : Pool
        The configurations, with their labels and the confidence in each.
    {common_attributes}

    Examples
    --------
    {example_data}
    >>> len(PseudoLabeller(pool_size=3).fit(X[::3], y[::3]).pool_.values)
    3
    """

    def __init__(
        self,
        *,
        labeller: Labeller = "guided",
        pool_size: int = 3000,
        classes: int | None = None,
        knowledge: KnowledgeLike = None,
        random_state: int | None = 0,
    ):
        super().__init__(classes=classes, knowledge=knowledge, random_state=random_state)
        self.labeller = labeller
        self.pool_size = pool_size

    def fit(
        self,
        X: Table,
        y: ArrayLike,
        groups: ArrayLike | None = None,
        unlabelled: Table | None = None,
        guided: GuidedRegressor | None = None,
        *,
        related: Related | None = None,
    ) -> Self:
        """Generate the pool, and label it.

        `guided`, if already fitted to the same rows with the same parameters, is not fitted again. `related` tables
        are as for `GuidedRegressor`.
        """
        if self.labeller not in ("guided", "graph"):
            raise ValueError(f"labeller must be 'guided' or 'graph', not {self.labeller!r}.")
        if related and self.labeller == "graph":
            raise InputError(
                "the graph labeller cannot learn from related tables. Set labeller='guided', or omit them."
            )
        with limit_threads():
            rows = self._fit_preprocessing(X, y, groups)
            configurations = self._generate_pool(rows, X, unlabelled)
            halves = rows.split_folds(self.seed_, 2)
            chi_models = [fit_curves(self.encoding_, rows[~half]) for half in halves]
            refit: Callable[[EncodedRows], Predictor]
            if self.labeller == "graph":
                x = self.encoding_.encode(configurations)
                refit = partial(_fit_graph, self.encoding_, unlabelled=x)
                self.model_, out_of_fold = refit(rows), rows.predict_out_of_fold(refit, self.seed_)
            else:
                if guided is None:
                    guided = GuidedRegressor(knowledge=self.knowledge, random_state=self.random_state)
                    guided.fit(X, y, groups, related=related)
                # Related tables add columns to the encoding.
                self.encoding_, self.model_, out_of_fold = guided.encoding_, guided.model_, guided.held_out_
                rows, x = replace(rows, x=self._encode_table(X)), self.encoding_.encode(configurations)
                refit = partial(refit_guided_model, guided)
            self._target_levels, counts = np.unique(rows.z, return_counts=True)
            self._target_ranks = (np.cumsum(counts) - counts / 2) / len(rows)
            self._half_models = [(refit(rows[half]), chi) for half, chi in zip(halves, chi_models, strict=True)]
            values = self.scale_.inverse_transform(self.model_.predict(x)) if len(x) else np.empty(0)
            held_out = self.scale_.inverse_transform(out_of_fold)
            self.pool_ = Pool(configurations, values, self._compute_confidence(x), held_out)
        return self

    def configurations(
        self, X: Table, y: ArrayLike, groups: ArrayLike | None = None, unlabelled: Table | None = None
    ) -> pd.DataFrame:
        """Return the configurations that `fit` would put in the pool, without labelling them."""
        with limit_threads():
            return self._generate_pool(self._fit_preprocessing(X, y, groups), X, unlabelled)

    def confidence(self, X: Table) -> np.ndarray:
        """Return each row's confidence: one minus the squared difference between the labeller's rank and CHI's.

        The two are fitted on opposite halves of the labelled rows, and the result is averaged over both assignments.
        """
        return self._compute_confidence(self._encode_table(X))

    def _generate_pool(self, rows: EncodedRows, X: Table, unlabelled: Table | None) -> pd.DataFrame:
        supplied = [self._validate_table(unlabelled)] if unlabelled is not None and np.shape(unlabelled)[0] else []
        space = infer_space(pd.concat([self._validate_table(X), *supplied]), self.encoding_, self.knowledge_)
        influence = dict(zip(space.names, fit_curves(self.encoding_, rows).compute_influence(rows.x), strict=True))
        generated = perturb_configurations(space, influence, self.pool_size, self.seed_)
        return pd.concat([*supplied, generated], ignore_index=True)

    def _compute_confidence(self, x: np.ndarray) -> np.ndarray:
        if not len(x):
            return np.empty(0)
        rank = partial(np.interp, xp=self._target_levels, fp=self._target_ranks)
        differences = [
            rank(labeller.predict(x)) - rank(chi.predict(x[:, : len(chi.variable_indices)]))
            for labeller, chi in self._half_models
        ]
        return 1 - np.mean(np.square(differences), axis=0)


@dataclass(frozen=True)
class NeighbourGraph:
    """Label propagation over a nearest-neighbour graph: the paper's manifold predictor."""

    columns: np.ndarray | slice
    column_weights: np.ndarray
    nodes: KDTree
    values: np.ndarray

    def predict(self, x: np.ndarray) -> np.ndarray:
        edges = _build_edges(self.nodes, x[:, self.columns] * self.column_weights)
        return edges @ self.values / edges.sum(axis=1)


def _fit_graph(encoding: Encoding, rows: EncodedRows, unlabelled: np.ndarray) -> NeighbourGraph:
    """Set each unlabelled node to the weighted mean of its neighbours, iteratively. Labelled nodes are clamped."""
    curves = fit_curves(encoding, rows)
    selected = select_interaction_columns(encoding, rows, curves.curve_variables, curves.predict(rows.x))
    columns = slice(None) if selected is None else selected
    weights = np.sqrt(curves.compute_influence(rows.x) + 0.01)[encoding.variable_indices][columns]
    rows = replace(rows, x=rows.x[:, columns]).average_duplicates()
    labelled, unlabelled = rows.x * weights, unlabelled[:, columns] * weights
    if len(unlabelled) < 2:
        return NeighbourGraph(columns, weights, KDTree(labelled), rows.z)
    # Every node also has edges to labelled nodes. Otherwise a few labels among thousands converge to their mean.
    to_labelled = _build_edges(KDTree(labelled), unlabelled) * max(len(unlabelled) / len(labelled), 1)
    to_unlabelled = _build_edges(KDTree(unlabelled), unlabelled, skip=1)
    label_sums, degrees = to_labelled @ rows.z, to_labelled.sum(axis=1) + to_unlabelled.sum(axis=1)
    values = label_sums / to_labelled.sum(axis=1)
    for _ in range(_PROPAGATION_STEPS):
        values = (label_sums + to_unlabelled @ values) / degrees
    return NeighbourGraph(columns, weights, KDTree(np.vstack([labelled, unlabelled])), np.append(rows.z, values))


def _build_edges(nodes: KDTree, points: np.ndarray, skip: int = 0) -> sparse.csr_array:
    """Connect each point to its nearest `nodes` after the first `skip`, weighted by inverse squared distance."""
    distances, indices = nodes.query(points, list(range(skip + 1, min(_NEIGHBOUR_COUNT + skip, nodes.n) + 1)))
    weights, offsets = 1 / (distances.ravel() ** 2 + 1e-9), np.arange(len(points) + 1) * indices.shape[1]
    return sparse.csr_array((weights, indices.ravel(), offsets), shape=(len(points), nodes.n))
