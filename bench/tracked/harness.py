"""The overhead of the harness: planning, scheduling, guarding and gathering cells whose model does nothing."""

from distributed import Client

import confssl
from confssl.data.simulated_gateway import simulate_gateway

from .common import TimedBenchmark

_MATRIX = {
    "datasets": {"gateway": {"path": "gateway.csv", "target": "p", "simulated": True}},
    "ssl": {"datasets": ["gateway"], "task": "regression", "models": ["sklearn.dummy.DummyRegressor"], "repeats": 20},
}


class Harness(TimedBenchmark):
    def setup_cache(self) -> None:
        simulate_gateway(100).to_csv("gateway.csv", index=False)

    def setup(self) -> None:
        local = {"processes": False, "protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        self.client = Client(n_workers=1, threads_per_worker=1, **local)

    def teardown(self) -> None:
        self.client.close()

    def time_20_cells(self) -> None:
        table = confssl.run(_MATRIX, client=self.client, quiet=True)
        assert list(table["status"]) == ["ok"] * 20
