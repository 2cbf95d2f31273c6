"""Threads. Numerical libraries are limited to one, so that no result depends on the number of cores."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from threading import Thread

from threadpoolctl import get_cached_controller


@contextmanager
def limit_threads() -> Iterator[None]:
    """Limit BLAS and OpenMP to one thread within the block.

    The BLAS limit is process-wide, so code that enters this block from several threads must also enter it around them.
    """
    with get_cached_controller().limit(limits=1):
        yield


@contextmanager
def create_thread_pool() -> Iterator[Executor]:
    """Yield a pool with one thread per core, for independent work outside a run, where there is no cluster."""
    with limit_threads(), ThreadPoolExecutor(os.cpu_count()) as pool:
        yield pool


def start_daemon_thread[T](function: Callable[[], T]) -> Future[T]:
    """Call `function` in a thread that, unlike one of a thread pool, does not block the exit of the process."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future
