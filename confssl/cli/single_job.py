"""`confssl predict` for a single job, described as for sbatch: by options, environment variables and a script."""

import os
import select
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from confssl.core.console import print_message
from confssl.core.errors import InputError
lazy from confssl.inference.job_model import JobModel
lazy from confssl.inference.sbatch import merge_options, parse_arguments, parse_environment, reject_option

_STDIN_TIMEOUT_SECONDS = 1.0


def split_arguments(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Split command-line arguments into file names and sbatch options."""
    options, files = parse_arguments(arguments)
    for argument in files:
        if argument.startswith("-") and argument != "-":
            reject_option(argument)
    return files, options


def is_script(file: str) -> bool:
    """Return whether `file` is "-" (standard input) or starts like a batch script."""
    with suppress(OSError):  # The job reader reports an unreadable file.
        if file != "-" and Path(file).is_file():
            with Path(file).open("rb") as content:
                return content.read(7).startswith((b"#!", b"#SBATCH"))
    return file == "-"


def print_advice(model: JobModel, files: Sequence[str], options: dict[str, str], quantile: float | None) -> None:
    """Print only the advised option to standard output, so that a shell can pass it to sbatch."""
    if len(files) > 1:
        raise InputError(f"{files[0]} is a batch script, so it must be the only file. Remove {files[1]}.")
    file = next(iter(files), None)
    script = Path(file) if file and file != "-" else _read_stdin(blocking=bool(file) or not options)
    if not (options or str(script).strip()):
        raise InputError("there is no job to advise. Pass a file of jobs, a batch script, or options such as --time.")
    advice = model.advise(script, quantile, **merge_options(parse_environment(os.environ), options))
    for note in advice.notes:
        print_message(note, sys.stderr)
    if advice.reason:
        print_message(f"Advised {advice.option} because {advice.reason}.", sys.stderr)
    print_message(advice.option)


def _read_stdin(blocking: bool) -> str:
    """Read a script from standard input. Unless `blocking`, time out on a pipe that is open but idle."""
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    if not (blocking or select.select([sys.stdin], [], [], _STDIN_TIMEOUT_SECONDS)[0]):
        print_message("No script was received on standard input. To wait for one, pass - as the file.", sys.stderr)
        return ""
    return sys.stdin.buffer.read().decode(errors="replace")
