import dask
import dask.dataframe as dd
import pandas as pd

from confssl.core.steps import Step
from confssl.data.task_graph import compute_steps, to_dataframe


def test_chain_of_steps_may_exceed_recursion_limit():
    step = Step("first", "d", int)
    for _ in range(1500):
        step = Step("next", "d", lambda value: value + 1, (step,))
    assert compute_steps(step) == (1500,)


def test_steps_become_partitions_of_dataframe():
    shared = Step("shared", "d", lambda: 10)
    steps = [Step("part", "d", lambda base, n=n: pd.DataFrame({"x": [base + n]}), (shared,)) for n in range(3)]
    frame = to_dataframe(steps, pd.DataFrame({"x": [0]}))
    assert frame.compute(scheduler="synchronous")["x"].tolist() == [10, 11, 12]
    assert frame.partitions[1].compute(scheduler="synchronous")["x"].tolist() == [11]


def test_step_accepts_delayed_dataframes_reductions_and_partitions():
    frame = dd.from_pandas(pd.DataFrame({"x": range(6)}), npartitions=3)
    needs = dask.delayed(frame), dask.delayed(frame["x"].sum()), frame.to_delayed()[1]
    step = Step("all", "d", lambda whole, total, partition: (len(whole), total, partition["x"].tolist()), needs)
    assert compute_steps(step) == ((6, 15, [2, 3]),)
