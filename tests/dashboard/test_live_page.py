import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import confssl
from confssl.report.ranking import build_leaderboard
from confssl.runner.executor import FutureRetainer
from confssl.studies.base import open_run
from tests.helpers import create_threaded_client, make_gated_estimator, read_line_containing, wait_until, write_toml
from tests.runner.helpers import start_scheduler, start_worker

HTML_NAME = "<img src=x onerror=alert(1)>"


def read_counts(page):
    """Read all counts in one call, because the page may be rendered again between two calls."""
    states = ["done", "failed", "reused", "running", "waiting"]
    page.wait_for_selector("#done")
    shown = page.evaluate("states => states.map(state => document.getElementById(state).innerText)", states)
    return dict(zip(states, map(int, shown), strict=True))


def read_leaders(page):
    return page.locator("#leaderboard .leader th").all_inner_texts()


def get_stored_leader(directory):
    return build_leaderboard(open_run(directory)).query("study == 'ssl'")["model"].iloc[0]


@pytest.mark.parametrize("cluster_kind", ["local", "external"])
def test_page_agrees_with_terminal(cluster_kind, matrix, start, page, tmp_path):
    matrix["estimators"] = make_gated_estimator(tmp_path) | {"raising": {"class": "tests.faulty.Raising"}}
    matrix["datasets"][HTML_NAME] = matrix["datasets"].pop("gateway")
    matrix["ssl"] |= {"datasets": [HTML_NAME], "models": ["sklearn.linear_model.Ridge", "chi", "raising"]}
    matrix["demand"] |= {"models": ["gated"], "repeats": 1}
    path, options = write_toml(tmp_path / "m.toml", matrix), ("--workers", 2, "--dashboard", 0, "--keep-open")
    if cluster_kind == "external":
        _, address = start_scheduler(start, tmp_path, extra_arguments=("--dashboard-prefix", "/team/dask"))
        start_worker(start, address)
        options = ("--scheduler", address)
    run = start("confssl", "run", path, *options)
    link = read_line_containing(run, "Dashboard:").split()[-1]
    assert ("/team/dask/confssl" in link) == (cluster_kind == "external")

    wait_until(lambda: list(tmp_path.glob("gate.*.pid")))
    page.goto(link)
    wait_until(lambda: (counts := read_counts(page))["running"] == 1 and not counts["waiting"] and counts["failed"])
    # Only the gated cell is left, so the terminal will end with one more done.
    page.locator("#grids td", has_text="▶ 0/1").wait_for()
    running_counts, leader = read_counts(page), get_stored_leader(tmp_path / "results/m")
    wait_until(lambda: read_leaders(page)[:1] == [leader])
    assert "ZeroDivisionError: planted" in page.inner_text("#failures")
    assert f"{HTML_NAME} (simulated)" in page.inner_text("#grids")
    page.locator("iframe").first.scroll_into_view_if_needed()
    page.frame_locator("iframe").first.locator("canvas").first.wait_for()
    assert page.problems == []
    for width in (390, 1024):
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    groups = page.context.new_page()
    assert groups.goto(page.get_by_role("link", name="Groups").evaluate("link => link.href")).ok
    groups.wait_for_function("window.Bokeh?.documents.length")
    groups.close()

    (tmp_path / "gate").touch()
    terminal = read_line_containing(run, "reused, in")
    done, failed = map(int, re.search(r"(\d+) done, (\d+) failed", terminal).groups())
    assert running_counts == {"done": done - 1, "failed": failed, "reused": 0, "running": 1, "waiting": 0}
    read_line_containing(run, "stays open" if cluster_kind == "local" else "Report:")
    page.reload()
    page.locator("#phase", has_text="Finished").wait_for()
    assert terminal.startswith(page.inner_text("#summary") + ", in")
    assert leader == get_stored_leader(tmp_path / "results/m")
    if cluster_kind == "local":
        run.send_signal(signal.SIGINT)
        page.locator("#notice", has_text="has closed").wait_for()
    else:
        second_link = read_line_containing(start("confssl", "run", path, *options), "Dashboard:").split()[-1]
        page.goto(second_link)
        page.locator("#phase", has_text="Finished").wait_for()
        assert read_counts(page) == {"done": 0, "failed": failed, "reused": done, "running": 0, "waiting": 0}
        page.goto(link)
        assert read_counts(page)["done"] == done


def test_concurrent_runs_have_separate_pages_without_bokeh_dashboard(matrix, page, capsys):
    del matrix["ssl"]
    with create_threaded_client(scheduler_kwargs={"dashboard": False}) as client:
        matrices = [matrix | {"demand": matrix["demand"] | {"models": [model]}} for model in ("tree", "median")]
        with ThreadPoolExecutor() as pool:
            tables = list(pool.map(lambda run_matrix: confssl.run(run_matrix, client=client), matrices))
        shown = []
        for link in re.findall(r"Dashboard: (\S+)", capsys.readouterr().err):
            page.goto(link)
            shown.append(read_counts(page)["done"])
            assert read_leaders(page)
            assert not page.locator("iframe").first.is_visible()
    assert sorted(shown) == sorted(map(len, tables))
    assert page.problems == []


def test_page_survives_worker_restart_after_timeout(matrix, client, page, capsys):
    del matrix["ssl"]
    matrix["demand"] |= {"models": ["median", "tests.faulty.Hanging"], "repeats": 1}
    table = confssl.run(matrix | {"timeout": 6}, client=client)
    page.goto(re.search(r"Dashboard: (\S+)", capsys.readouterr().err)[1])
    assert read_counts(page) == {"done": len(table) - 1, "failed": 1, "reused": 0, "running": 0, "waiting": 0}
    assert "timeout of 6 s" in page.inner_text("#failures")


def test_retainer_releases_only_results_lost_with_worker(client):
    client.wait_for_workers(2)
    leaving, staying = client.nthreads()
    with FutureRetainer(client) as retainer:
        for key, worker in {("lost", 0): leaving, ("kept", 0): staying}.items():
            retainer.retain(future := client.submit(int, key=key, workers=[worker]))
            future.result()
        client.restart_workers([leaving])
        wait_until(lambda: ("lost", 0) not in client.cluster.scheduler.tasks)
        assert client.cluster.scheduler.tasks["kept", 0].state == "memory"
