"""Conversion of steps to Dask graphs and collections."""

from collections.abc import Sequence
from typing import Any
from uuid import uuid4

import dask
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias, Task, TaskRef
from dask.typing import Key
lazy import dask.dataframe as dd
lazy import pandas as pd

from confssl.core.steps import Step, sort_topologically
from confssl.core.threads import limit_threads


def build_graph(steps: Sequence[Step]) -> dict[Key, Any]:
    """Return one flat Dask graph with the tasks of `steps` and of all their dependencies.

    `dask.delayed` would copy the list of all preceding layers for every step, which takes quadratic time.
    """
    steps, graph = sort_topologically(steps), {}
    # The partitions of one dataframe share a graph.
    subgraphs = {id(need.dask): need.dask for step in steps for need in step.needs if isinstance(need, Delayed)}
    for subgraph in subgraphs.values():
        graph.update(subgraph)
    return graph | {step.key: Task(step.key, step.work, *(TaskRef(need.key) for need in step.needs)) for step in steps}


def to_delayed(*steps: Step) -> list[Delayed]:
    """Return one `Delayed` per step, to pass to `map_partitions` or any other Dask function."""
    # `map_partitions` moves the task of a `Delayed` to a new key. Without an alias, the step would run twice.
    keys, layer = [f"{step.name}-{step.token}" for step in steps], f"steps-{uuid4().hex}"
    aliases = {key: Alias(key, step.key) for key, step in zip(keys, steps, strict=True)}
    graph = HighLevelGraph({layer: build_graph(steps) | aliases}, {layer: set()})
    return [Delayed(key, graph, layer=layer) for key in keys]


def to_dataframe(steps: Sequence[Step], meta: pd.DataFrame) -> dd.DataFrame:
    """Return the Dask dataframe whose partitions are the results of `steps`, with the columns and types of `meta`."""
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_delayed(to_delayed(*steps), meta=meta, verify_meta=False)


def compute_steps(*steps: Step, scheduler: str = "threads") -> tuple[Any, ...]:
    """Compute `steps` in this process, and return their results. Exceptions propagate unchanged."""
    with limit_threads():
        return dask.compute(*to_delayed(*steps), scheduler=scheduler)
