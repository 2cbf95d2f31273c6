from urllib.request import urlopen

import dask
import dask.dataframe as dd
import pandas as pd
from dask.utils import key_split
from distributed.spill import SpillBuffer

from confssl.core.steps import Step
from confssl.data.task_graph import to_dataframe, to_delayed
from confssl.runner.executor import RunGraph
from confssl.runner.guard import Guard
from tests.helpers import create_threaded_client


def build_submission(*steps):
    return RunGraph(Guard()).build_submission(steps)


def test_dask_groups_page_opens_for_any_step_names():
    frame = dd.from_map(lambda n: pd.DataFrame({"x": [n]}), [1, 2, 3], label="a").repartition(npartitions=2) * 2
    step = Step("pool", "d", lambda *parts: sum(part["x"].sum() for part in parts), tuple(frame.to_delayed()))
    for name in ("pool", "Zebra", "pool", "self-training", "7"):
        step = Step(name, "d", lambda value: value + 1, (step,))
    with create_threaded_client() as client:
        [future] = client.get(*build_submission(step), sync=False)
        assert future.result() == 17
        assert {"pool", "Zebra", "self_training", "7"} <= set(map(key_split, client.cluster.scheduler.tasks))
        with urlopen(client.dashboard_link.replace("status", "groups")) as response:
            assert response.status == 200


def test_step_runs_once_across_shuffle_and_reduction():
    calls = []
    offset = Step("offset", "d", lambda: calls.append("offset") or 10)
    steps = [Step("part", "d", lambda n=n: pd.DataFrame({"user": [0, 1, 2], "x": n})) for n in range(3)]
    frame = to_dataframe(steps, pd.DataFrame({"user": [0], "x": 0}))
    frame = frame.map_partitions(lambda part, value: part.assign(x=part["x"] + value), *to_delayed(offset), meta=frame)
    frame = frame.shuffle("user", shuffle_method="tasks")
    sums = [Step("sum", "d", lambda part: part["x"].sum(), (part,)) for part in frame.to_delayed()]
    last = Step("last", "d", lambda *values: values, (offset, dask.delayed(frame["x"].max()), *sums))
    graph, [key] = build_submission(last)
    value, maximum, *partition_sums = dask.get(graph, key)
    assert (value, maximum, sum(partition_sums), calls) == (10, 12, 99, ["offset"])


def test_any_result_can_be_spilled(tmp_path):
    step = Step("first", "d", int)
    for _ in range(200):
        step = Step("é" * 300, "数" * 300, lambda value: value + 1, (step,))
    _, [key] = build_submission(step)
    spilled = SpillBuffer(str(tmp_path), target=0)
    spilled[key] = 200
    assert (list(spilled.slow), spilled[key]) == ([key], 200)
