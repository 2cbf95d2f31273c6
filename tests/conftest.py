import os
import re
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import pytest
import sklearn.utils  # noqa: F401 (it loads OpenMP and the BLAS of SciPy, which are limited below)
from hypothesis import settings
from threadpoolctl import threadpool_limits

import confssl.runner.gc_settings  # noqa: F401 (as in the command)
from confssl.data.simulated_gateway import simulate_gateway
from confssl.data.simulated_jobs import simulate_jobs
from confssl.runner.cluster import ClusterOptions, open_client
from tests.commands import ForkedProcess, run_forked, run_fresh, start_fresh, start_preloaded_fork_server
from tests.helpers import TIMEOUT_SECONDS

# Two test processes share the cores, and idle threads would spin on them.
threadpool_limits(1)
TESTS_DIRECTORY = Path(__file__).parent
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Run the slow files first, which start processes or check estimators, so that both workers finish together."""
    slow_paths = {test.path for test in items if {"start", "cli", "client", "page", "check"} & set(test.fixturenames)}
    items.sort(key=lambda test: test.path not in slow_paths)


@pytest.fixture(scope="session", autouse=True)
def _set_environment(tmp_path_factory, request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONFSSL_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("PYTHONPATH", str(TESTS_DIRECTORY.parent), prepend=os.pathsep)
        # Otherwise each new interpreter would compile the package again.
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        if any({"start", "cli", "client"} & set(test.fixturenames) for test in request.session.items):
            start_preloaded_fork_server()
        yield


@pytest.fixture(scope="session")
def shared():
    directory = TESTS_DIRECTORY.parents[1] / "shared"
    if not (directory / "data").is_dir():
        pytest.skip("the real traces and reference answers are not at ../shared")
    return directory


@pytest.fixture(scope="module")
def client():
    """A cluster of two workers. Its scheduler blocks Dask's performance report, which takes longer than most runs."""
    with open_client(ClusterOptions(workers=2, dashboard="0")) as client:
        client.cluster.scheduler.blocked_handlers = ["performance_report"]
        yield client


@pytest.fixture(scope="session")
def gateway():
    table = simulate_gateway(200).astype(float)
    return table.drop(columns="p"), table["p"].to_numpy()


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A small simulated table and job trace."""
    directory = tmp_path_factory.mktemp("files")
    simulate_gateway(200).to_csv(directory / "gateway.csv", index=False)
    (directory / "jobs.swf").write_text(simulate_jobs(3000))
    return directory


@pytest.fixture
def matrix(files):
    return {
        "datasets": {
            "gateway": {"path": str(files / "gateway.csv"), "target": "p", "pool": 200, "simulated": True},
            "jobs": {"path": str(files / "jobs.swf"), "simulated": True},
        },
        "ssl": {"datasets": ["gateway"], "labelled": 40, "repeats": 1, "confidence": [0.9], "fraction": [0.3, 0.9]},
        "demand": {"datasets": ["jobs"], "target": "run_time", "max_depth": [0, 2, 5], "min_info_gain": [0.0, 1e5]},
    }


@pytest.fixture
def few_settings(matrix):
    """Limits the matrix's table to three features, because explaining all eight takes seconds."""
    matrix["datasets"]["gateway"]["features"] = ["di", "ar", "rs"]


@pytest.fixture
def cli(tmp_path):
    """Runs a command. With `fresh` it gets a new interpreter, for tests of start-up and shutdown."""

    def run_command(*arguments, status=0, fresh=False):
        result = (run_fresh if fresh else run_forked)(["confssl", *map(str, arguments)], tmp_path)
        assert result.returncode == status, result.stdout + result.stderr
        assert "Traceback" not in result.stderr, result.stderr
        return result

    return run_command


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("Chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    options = ["--disable-quic", "--disable-sync"]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium, args=options) as browser,
    ):
        yield browser


@pytest.fixture
def page(browser):
    """A page in headless Chromium that can reach this machine only. `page.problems` lists its errors."""
    with browser.new_context(viewport={"width": 1400, "height": 900}) as context:
        context.set_default_timeout(TIMEOUT_SECONDS * 1000)
        page = context.new_page()
        page.problems = []
        page.on("console", lambda message: message.type == "error" and page.problems.append(message.text))
        page.on("pageerror", lambda error: page.problems.append(str(error)))
        page.on("dialog", lambda dialog: (page.problems.append("a script ran"), dialog.dismiss()))
        external_url = re.compile(r"^https?://(?!127\.0\.0\.1)")
        page.route(external_url, lambda route: (page.problems.append(route.request.url), route.abort()))
        yield page


@pytest.fixture
def start(tmp_path):
    """Starts a module as a process, and kills its process group after the test.

    With `fresh` it gets a new interpreter, for tests of start-up, shutdown or imports.
    """
    processes = []

    def start_process(*arguments, fresh=False, **options):
        processes.append((start_fresh if fresh else ForkedProcess)(list(map(str, arguments)), tmp_path, **options))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
