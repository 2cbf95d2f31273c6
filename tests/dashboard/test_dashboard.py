import signal
import socket
from contextlib import suppress
from urllib.request import urlopen

import psutil

from confssl.runner.cluster import ClusterOptions, get_dashboard_link, open_client
from tests.helpers import (
    TIMEOUT_SECONDS,
    list_journaled_models,
    make_gated_estimator,
    read_line_containing,
    wait_until,
    write_toml,
)

PLOT_NAMES_SCRIPT = """(column) => Bokeh.documents.flatMap(d => [...d._all_models.values()])
    .filter(m => m.data && m.data[column] && m.data.name).flatMap(m => [...m.data.name])"""


def list_listening_addresses(parent):
    for process in (parent, *parent.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            yield from (
                connection.laddr.ip for connection in process.net_connections() if connection.status == "LISTEN"
            )


def test_dashboard_uses_free_port_if_requested_port_is_in_use():
    with socket.create_server(("127.0.0.1", 0)) as server:
        used_port = server.getsockname()[1]
        with open_client(options := ClusterOptions(workers=1, dashboard=str(used_port))) as client:
            link = get_dashboard_link(client, options)
            assert f":{used_port}/" not in link
            with urlopen(link.replace("status", "health")) as response:
                assert response.status == 200


def test_run_can_be_watched_reported_and_kept_open(matrix, few_settings, start, cli, page, tmp_path):
    matrix["estimators"] = make_gated_estimator(tmp_path)
    models = ["chi", "self-training", "co-training", "bagging", "adaboost", "gated"]
    matrix["ssl"] |= {"models": models, "labeller": "graph", "pseudo_weight": 0.3, "fraction": 0.3}
    matrix["demand"]["models"] = ["tree", "user-last"]
    run = start("confssl", "run", write_toml(tmp_path / "m.toml", matrix), "--workers", "2", "--keep-open")
    link = read_line_containing(run, "Dashboard:").split()[-1]
    addresses = list(list_listening_addresses(psutil.Process(run.pid)))
    assert len(addresses) >= 4
    assert set(addresses) == {"127.0.0.1"}

    wait_until(lambda: {*models, "tree", "user-last"} - list_journaled_models(tmp_path / "results/m") == {"gated"})
    page.goto(link)
    page.get_by_role("link", name="Status").click()
    bars = {model.replace("-", "_") for model in models} | {"tree", "user_last", "read_jobs", "read_table", "pool"}
    page.wait_for_function("window.Bokeh?.documents.length")
    wait_until(lambda: bars <= set(page.evaluate(PLOT_NAMES_SCRIPT, "done")))
    wait_until(lambda: {"self_training", "tree"} <= set(page.evaluate(PLOT_NAMES_SCRIPT, "duration")))
    page.goto("about:blank")  # The plots would keep a core busy.

    cli("report", "results/m")
    report = (tmp_path / "results/m/report.html").read_text()
    assert "This run has not finished" in report
    assert "Error in run_time" in report

    (tmp_path / "gate").touch()
    read_line_containing(run, "The dashboard stays open")
    assert page.request.get(link).ok
    page.goto((tmp_path / "results/m/dask-report.html").as_uri())
    page.problems.clear()
    page.reload()
    page.get_by_text("Task Stream").first.wait_for()
    assert page.problems == []
    assert page.locator("[href^=http][rel], [src^=http]").count() == 0
    run.send_signal(signal.SIGINT)
    assert run.wait(TIMEOUT_SECONDS) == 0
