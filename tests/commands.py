"""Runs a module as `python -m` does, in a forked process that has the slow imports loaded already."""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
from itertools import pairwise
from multiprocessing.connection import Connection
from tempfile import TemporaryFile
from unittest.mock import patch

import dask

from confssl.runner.cluster import START_METHOD, start_fork_server
from confssl.runner.compat import skip_main_import


def start_preloaded_fork_server():
    """Start the process from which commands and the workers of local clusters are forked."""
    start_fork_server([__name__, "tests.preloaded"])


class ForkedProcess:
    """The subset of `subprocess.Popen` that the tests use. The process leads a new session."""

    def __init__(self, arguments, directory, env=None, preexec_fn=None, stdout=None, stderr=None):
        read_descriptor, write_descriptor = os.pipe()
        self.stdout = os.fdopen(read_descriptor)
        # multiprocessing can pass a Connection to a new process, but not a file.
        outputs = [Connection(os.dup(file.fileno() if file else write_descriptor)) for file in (stdout, stderr)]
        os.close(write_descriptor)
        settings = arguments, directory, dict(env or os.environ), preexec_fn, outputs
        self._process = multiprocessing.get_context(START_METHOD).Process(target=_run_module, args=settings)
        with skip_main_import(), outputs[0], outputs[1]:
            self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    @property
    def returncode(self):
        return self._process.exitcode

    def send_signal(self, signal_number):
        os.kill(self.pid, signal_number)

    def wait(self, timeout=None):
        self._process.join(timeout)
        assert self.returncode is not None, f"the process did not exit within {timeout} s"
        return self.returncode


def start_fresh(arguments, directory, **options):
    """Start the module like `ForkedProcess`, but in a new interpreter."""
    # A shell's background jobs ignore SIGINT, and the child would inherit that.
    defaults = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "preexec_fn": _enable_sigint}
    command = [sys.executable, "-m", *arguments]
    return subprocess.Popen(command, cwd=directory, start_new_session=True, text=True, **defaults | options)


def run_forked(arguments, directory):
    with TemporaryFile("w+") as stdout, TemporaryFile("w+") as stderr:
        process = ForkedProcess(arguments, directory, stdout=stdout, stderr=stderr)
        try:
            process.wait()
        finally:
            process.kill()
            process.stdout.close()
        stdout.seek(0), stderr.seek(0)
        return subprocess.CompletedProcess(arguments, process.returncode, stdout.read(), stderr.read())


def run_fresh(arguments, directory):
    return subprocess.run(
        [sys.executable, "-m", *arguments], cwd=directory, capture_output=True, text=True, check=False
    )


def _run_module(arguments, directory, environment, preexec_fn, outputs):
    os.setsid()
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    dask.config.refresh()
    for stream, output in zip((sys.stdout, sys.stderr), outputs, strict=True):
        with output:
            os.dup2(output.fileno(), stream.fileno())
    sys.stdout = os.fdopen(1, "w", closefd=False)  # The previous object caches whether its file was seekable.
    if preexec_fn:
        preexec_fn()
    if arguments[:2] == ["confssl", "run"] and "--scheduler" not in arguments:
        # The command's own fork server would import everything again, which takes seconds in each test.
        # multiprocessing has no public way to start one without exec. `patch` raises if this function goes away.
        with patch("multiprocessing.util.spawnv_passfds", _fork_without_exec):
            start_fork_server([])
    _enable_sigint()
    sys.argv[:] = arguments
    runpy.run_module(arguments[0], run_name="__main__")


def _enable_sigint():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])


def _fork_without_exec(_python, arguments, descriptors):
    """Run the program of `python -c` in a fork of this process, which keeps only `descriptors` open."""
    if pid := os.fork():
        return pid
    try:
        boundaries = sorted({2, *descriptors, os.sysconf("SC_OPEN_MAX")})
        for low, high in pairwise(boundaries):
            os.closerange(low + 1, high)
        exec(arguments[arguments.index("-c") + 1], {})
    finally:
        os._exit(0)
