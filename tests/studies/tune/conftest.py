from itertools import product

import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def table():
    """A simulated system, in a file that is sorted by its target and has a second output."""
    rows = pd.DataFrame(product([1, 2, 4, 8, 16], range(6), [0, 1]), columns=["threads", "level", "cache"])
    noise = np.random.default_rng(0).lognormal(0, 0.02, len(rows))
    seconds = (16 / rows["threads"] + rows["threads"] + (rows["level"] - 2) ** 2) * (2 - rows["cache"]) * noise
    return rows.assign(seconds=seconds, rate=1 / seconds).sort_values("seconds", ignore_index=True)


@pytest.fixture
def tuning(table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table.to_csv("system.csv", index=False)
    config = {"path": "system.csv", "target": "seconds", "goal": "minimise", "drop": ["rate"], "simulated": True}
    return {"datasets": {"system": config}, "tune": {"datasets": ["system"], "budget": 8, "repeats": 2}}
