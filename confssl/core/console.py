"""Terminal and log output in which text from users' files cannot act as markup or control codes."""

import re
from typing import Any, TextIO

lazy from rich.console import Console

# Control codes except tab and newline, line separators, bidirectional marks, and characters that XML forbids.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ufffe\uffff]")
_LOG_FILE_WIDTH = 200


def escape_control_codes(text: str) -> str:
    r"""Replace the control codes in `text` with their escape sequences.

    >>> print(escape_control_codes("a\x1b[2Jb"))
    a\x1b[2Jb
    """
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def print_message(text: str, file: TextIO | None = None) -> None:
    """Print `text` with its control codes escaped."""
    print(escape_control_codes(text), file=file)


def create_console(quiet: bool = False, stderr: bool = True) -> Console:
    """Return a Rich console that prints strings literally."""

    class PlainConsole(Console):
        def render_str(self, text: str, **options: Any) -> Any:
            return super().render_str(escape_control_codes(text), **options)

    console = PlainConsole(stderr=stderr, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = _LOG_FILE_WIDTH
    return console
