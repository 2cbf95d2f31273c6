"""Checks that a cluster has the client's code and data, and sets up its workers, including those that join later."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from importlib import import_module
from uuid import uuid4

from distributed import Client, Worker, WorkerPlugin
from threadpoolctl import OpenBLASController, threadpool_limits

from confssl.config.user_code import ModuleSnapshot, UserModules, get_code_versions, hash_package
from confssl.core.errors import InputError, RunError
from confssl.runner.compat import ProcessSettings, swap_process_settings
lazy from confssl.data.io.filesystem import list_files, path_exists


class WorkerSettings(WorkerPlugin):
    """Applies the settings of a local worker to another cluster's, and restores them when the last run ends.

    Estimators may start processes, which a daemon may not. The worker does not pause, because memory that a model
    keeps would never be freed. BLAS is limited for the whole process, because its threads share that limit.
    """

    _original: tuple[ProcessSettings, threadpool_limits]

    def setup(self, worker: Worker) -> None:
        if others := self._find_other_instances(worker):
            self._original = others[0]._original
            return
        import_module("scipy.linalg")  # Only a library that is loaded can be limited.
        self._original = swap_process_settings(worker, ProcessSettings(False, False)), threadpool_limits(1, "blas")
        OpenBLASController.clear_controlling_thread()

    def teardown(self, worker: Worker) -> None:
        if not self._find_other_instances(worker):
            swap_process_settings(worker, self._original[0])
            self._original[1].restore_original_limits()
            OpenBLASController.clear_controlling_thread()

    def _find_other_instances(self, worker: Worker) -> list[WorkerSettings]:
        return [other for other in worker.plugins.values() if isinstance(other, WorkerSettings) and other is not self]


class _UserModulesPlugin(WorkerPlugin):
    def __init__(self, snapshot: ModuleSnapshot) -> None:
        self._token, self._directory, self._modules = snapshot.token, snapshot.directory, snapshot.modules

    def setup(self, worker: Worker | None = None) -> None:
        # A scheduler or worker in the client's process has the snapshot already.
        if all(snapshot.token != self._token for snapshot in ModuleSnapshot.active):
            ModuleSnapshot(self._token, self._directory, self._modules).__enter__()

    def teardown(self, worker: Worker | None = None) -> None:
        for snapshot in list(ModuleSnapshot.active):
            if snapshot.token == self._token and not isinstance(snapshot, UserModules):
                snapshot.__exit__()


@contextmanager
def register_plugin(client: Client, plugin: WorkerPlugin) -> Iterator[None]:
    """Keep `plugin` on every worker within the context."""
    name = f"confssl-{uuid4().hex}"
    with suppress(OSError):  # A worker that is leaving cannot reply, but the others get the plugin.
        client.register_plugin(plugin, name)
    try:
        yield
    finally:
        if client.status == "running":
            with suppress(OSError):
                client.unregister_worker_plugin(name)


@contextmanager
def upload_user_modules(client: Client, snapshot: ModuleSnapshot) -> Iterator[None]:
    """Make `snapshot` importable on the scheduler and on every worker within the context."""
    if not snapshot.modules:
        yield
        return
    plugin = _UserModulesPlugin(snapshot)
    client.run_on_scheduler(plugin.setup)
    try:
        with register_plugin(client, plugin):
            yield
    finally:
        if client.status == "running":
            client.run_on_scheduler(plugin.teardown)


def describe_environment(urls: Sequence[str], packages: Sequence[str]) -> dict[str, str]:
    """Return this process's code versions, the size of the data at each URL, and the digest of each package."""
    sizes = {url: f"{sum(list_files(url).values()):,} bytes" if path_exists(url) else "absent" for url in urls}
    return (
        get_code_versions()
        | {f"the data {url}": size for url, size in sizes.items()}
        | {f"the code of {package}": hash_package(package) for package in packages}
    )


def check_cluster(client: Client, urls: Sequence[str], packages: Sequence[str], log: Callable[[str], None]) -> None:
    """Raise InputError unless every worker has the client's code and data. Wait for a worker if there is none."""

    # A nested function is pickled by value, so it also runs where confssl is not installed.
    def probe(urls: Sequence[str], packages: Sequence[str]) -> dict[str, str] | str:
        try:
            return import_module("confssl.runner.workers").describe_environment(urls, packages)
        except Exception as error:
            return f"{type(error).__name__}: {error}"

    expected = describe_environment(urls, packages)
    # The scheduler unpickles the tasks, so it needs the code but not the data.
    _compare_environment("the scheduler", client.run_on_scheduler(probe, [], packages), expected)
    while True:
        replies = client.run(probe, urls, packages, on_error="return")
        # OSError means that the worker has just left.
        if environments := {address: reply for address, reply in replies.items() if not isinstance(reply, OSError)}:
            break
        log("Waiting for a worker to join the scheduler.")
        _wait_for_worker(client)
    for address, environment in environments.items():
        _compare_environment(f"worker {address}", environment, expected)


def _wait_for_worker(client: Client) -> None:
    # An adaptive cluster starts a worker only when a task is waiting.
    try:
        client.submit(int, key=f"await_worker-{uuid4().hex}").result()
    except CancelledError as error:
        raise RunError("the scheduler was lost before a worker joined.") from error
    except Exception as error:
        raise RunError(f"no worker could run a task: {error}") from error


def _compare_environment(process: str, actual: object, expected: Mapping[str, str]) -> None:
    if not isinstance(actual, dict):
        raise InputError(f"{process} cannot load the code ({actual}). Install the client's packages there.")
    for subject, value in actual.items():
        if value != expected.get(subject):
            is_data = subject.startswith("the data")
            hint = "Put it on a shared file system, or give a URL" if is_data else "Install the client's version there"
            raise InputError(f"{process}: {subject} is {value}, and on this client {expected.get(subject)}. {hint}.")
