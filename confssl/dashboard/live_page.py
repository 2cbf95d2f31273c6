"""The dashboard page of a run. The client publishes the run's state, and the scheduler's web server serves it."""

import json
import re
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.resources import files
from math import inf
from threading import Event, Lock, Thread
from time import monotonic, thread_time
from typing import Any, Literal, Self
from uuid import uuid4

from distributed import Client, Scheduler
from tornado.web import HTTPError, RequestHandler

from confssl.core.console import escape_control_codes
from confssl.core.steps import Step
from confssl.runner.compat import get_dashboard_prefix
from confssl.runner.progress import ProgressTracker
lazy from confssl.report.charts import COLOURS
lazy from confssl.report.ranking import build_leaderboard
lazy from confssl.store.stored import StoredRun

_PAGE_NAME = "confssl"
_CONTENT_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".json": "application/json"}
_MAX_RUNS = 20
_UPDATE_INTERVAL_SECONDS = 0.5
_REQUEST_TIMEOUT_SECONDS = 3
_WATCH_TIMEOUT_SECONDS = 5
"""How long after the browser's last request a run still counts as watched."""
_MAX_CPU_SHARE = 0.05
"""Of one core, for each of the two threads."""


class LivePage:
    """A run's page, which is updated within this context. No error in it fails the run."""

    def __init__(self, client: Client, tracker: ProgressTracker, run: StoredRun, simulated: Sequence[str]) -> None:
        """`run.entries` is the list that the run appends to. `simulated` names the simulated data sets."""
        self.find_step: Callable[[Hashable], Step | None] = lambda key: None
        """Returns the step behind a task key."""
        self._client, self._tracker, self._run, self._simulated = client, tracker, run, simulated
        self._run_id = uuid4().hex[:8]
        self._phase: Literal["running", "finished", "stopped"] = "running"
        self._url_prefix: str | None = None
        self._ranking: dict[str, Any] = {"leaderboard": None, "curves": []}
        self._ranked_entry_count: int | None = None
        self._is_watched = False
        self._running_keys: Sequence[Hashable] = ()
        self._closed, self._publish_lock, self._ranking_lock = Event(), Lock(), Lock()

    def __enter__(self) -> Self:
        with suppress(Exception):
            if self._client.dashboard_link:
                self._url_prefix = self._client.run_on_scheduler(_install_page)
                self._publish_state()
        if self._url_prefix is not None:
            for update in (self._publish_state, self._update_ranking):
                Thread(target=self._run_periodically, args=[update], name="confssl dashboard", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        if self._phase == "running":
            self._phase = "stopped"
            self._publish_state()

    def get_link(self, dask_link: str) -> str:
        """Return the page's URL, given that of Dask's Status page. If the page is not installed, return the latter."""
        if self._url_prefix is None:
            return dask_link
        root = dask_link.rstrip("/").removesuffix("/status").removesuffix(self._url_prefix)
        return f"{root}{self._url_prefix}/{_PAGE_NAME}?run={self._run_id}"

    def finish(self, run: StoredRun, outlives_client: bool) -> None:
        """Show the run as finished. If the page `outlives_client`, its leaderboard is computed even if unwatched."""
        with self._ranking_lock:
            self._run, self._ranked_entry_count = run, None
        self._update_ranking(force=outlives_client and self._url_prefix is not None)
        self._phase = "finished"
        self._publish_state()

    def _run_periodically(self, update: Callable[[], None]) -> None:
        cpu_seconds = 0.0
        while not self._closed.wait(max(_UPDATE_INTERVAL_SECONDS, cpu_seconds / _MAX_CPU_SHARE)):
            start = thread_time()
            update()
            cpu_seconds = thread_time() - start

    def _update_ranking(self, force: bool = False) -> None:
        with self._ranking_lock:
            if (force or self._is_watched) and len(self._run.entries) != self._ranked_entry_count:
                # A finished run has its table cached. An unfinished one is copied, because its entries grow.
                run = self._run if self._run.manifest["finished"] else replace(self._run, entries=[*self._run.entries])
                self._ranking, self._ranked_entry_count = _rank_models(run), len(run.entries)

    def _publish_state(self) -> None:
        with self._publish_lock, suppress(Exception):
            if self._url_prefix is not None and self._client.status == "running":
                self._is_watched, self._running_keys = self._client.sync(
                    self._client.scheduler.confssl_publish,
                    run_id=self._run_id,
                    state=self._serialise_state(),
                    callback_timeout=_REQUEST_TIMEOUT_SECONDS,
                )

    def _serialise_state(self) -> str:
        """Return the JSON that page.js renders. Its size depends on the data sets and models, not on the cells."""
        running_steps = [step for step in map(self.find_step, self._running_keys) if step and self._phase == "running"]
        progress = self._tracker.take_snapshot(running_steps)
        state = {
            "name": self._run.manifest["name"],
            "simulated": self._simulated,
            "phase": self._phase,
            "summary": str(progress.counts),
            "counts": progress.counts,
            "elapsed_seconds": progress.elapsed_seconds,
            "remaining_seconds": progress.remaining_seconds,
            "groups": [[*key, counts] for key, counts in progress.group_counts.items()],
            "shared": sorted({f"{step.name} on {step.dataset}" for step in running_steps if not step.cells}),
            "failures": [replace(each, reason=escape_control_codes(each.reason)) for each in progress.failures],
            "colours": COLOURS,
        }
        return json.dumps(state | self._ranking, default=vars)


def _rank_models(run: StoredRun) -> dict[str, Any]:
    try:
        curves = [vars(each) | {"ticks": each.ticks} for study in run.studies.values() for each in study.curves(run)]
        return {"leaderboard": json.loads(build_leaderboard(run).to_json(orient="records")), "curves": curves}
    except Exception as error:
        return {"leaderboard_error": f"{type(error).__name__}: {error}", "curves": []}


@dataclass
class _RunRecord:
    state: str
    """JSON, which the scheduler passes on unparsed."""
    heartbeat_time: float = 0.0
    request_time: float = -inf


class _PageExtension:
    """Holds the state of each run on the scheduler. It adds a handler, because `run_on_scheduler` logs every call."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._runs: dict[str, _RunRecord] = {}
        prefix = get_dashboard_prefix(scheduler)
        self._has_plots, self.prefix = prefix is not None, prefix or ""
        route = rf"{re.escape(self.prefix)}/{_PAGE_NAME}(|\.json|\.js|\.css)"
        scheduler.http_application.add_handlers(".*", [(route, _PageHandler, {"extension": self})])
        scheduler.handlers["confssl_publish"] = self.publish

    def publish(self, run_id: str, state: str) -> tuple[bool, list[Any]]:
        """Store `state`. Return whether a browser is watching the run, and the keys of the executing tasks."""
        run = self._runs.setdefault(run_id, _RunRecord(state))
        run.state, run.heartbeat_time = state, monotonic()
        if len(self._runs) > _MAX_RUNS:
            del self._runs[min(self._runs, key=lambda other: self._runs[other].heartbeat_time)]
        workers = self._scheduler.workers.values()
        keys = [task.key for worker in workers for task in worker.executing if task in worker.processing]
        return run.heartbeat_time - run.request_time <= _WATCH_TIMEOUT_SECONDS, keys

    def render_state(self, run_id: str) -> str:
        """Return the JSON for the browser. An empty `run_id` selects the latest run."""
        if not (run := self._runs.get(run_id or next(reversed(self._runs), ""))):
            raise HTTPError(404)
        run.request_time = monotonic()
        scheduler = {
            "heartbeat_age": run.request_time - run.heartbeat_time,
            "has_plots": self._has_plots,
            "workers": len(self._scheduler.workers),
        }
        return f'{{"scheduler": {json.dumps(scheduler)}, "run": {run.state}}}'


class _PageHandler(RequestHandler):
    def initialize(self, extension: _PageExtension) -> None:
        self._extension = extension

    def get(self, suffix: str) -> None:
        suffix = suffix or ".html"
        if suffix == ".json":
            content = self._extension.render_state(self.get_argument("run", ""))
        else:
            content = files(__package__).joinpath(f"page{suffix}").read_text(encoding="utf-8")
        self.set_header("Content-Type", f"{_CONTENT_TYPES[suffix]}; charset=utf-8")
        self.set_header("Cache-Control", "no-cache")
        self.set_header("Content-Security-Policy", "default-src 'self'; img-src data:")
        self.write(content)


def _install_page(dask_scheduler: Scheduler) -> str:
    """Add the page to the scheduler's web server if it is not there yet, and return the dashboard's URL prefix."""
    if _PAGE_NAME not in dask_scheduler.extensions:
        dask_scheduler.extensions[_PAGE_NAME] = _PageExtension(dask_scheduler)
    return str(dask_scheduler.extensions[_PAGE_NAME].prefix)
