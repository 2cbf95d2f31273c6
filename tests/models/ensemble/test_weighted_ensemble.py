import numpy as np
import pandas as pd

from confssl import GuidedRegressor


def test_interval_of_unseen_category_covers_measured_categories():
    speeds = {"gzip": 1.0, "lz4": 0.4, "xz": 3.0}
    rows = pd.DataFrame([(c, 2**n) for c in speeds for n in range(8)], columns=["codec", "size"])
    model = GuidedRegressor().fit(rows, rows["codec"].map(speeds) * rows["size"])
    seen, unseen = model.predict_interval(pd.DataFrame({"codec": ["gzip", "zstd"], "size": 16})).itertuples()
    assert seen.high / seen.low < 1.5
    assert 1 < unseen.low < 0.4 * 16 < 3 * 16 < unseen.high < 300


def test_interval_of_unseen_category_is_wide_with_one_measured_category():
    rows = pd.DataFrame({"codec": "gzip", "size": 2.0 ** np.arange(12)})
    bounds = GuidedRegressor().fit(rows, rows["size"]).predict_interval(pd.DataFrame({"codec": ["xz"], "size": 16}))
    assert (bounds["high"] / bounds["low"]).item() > 4
