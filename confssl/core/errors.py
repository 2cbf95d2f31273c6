"""The errors that are shown to users as one message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Invalid input. The message names the file and the location, and gives a hint."""


class InsufficientDataError(InputError):
    """A valid data set has too few rows for the study. In a run, only its cells fail."""


class RunError(RuntimeError):
    """The run was aborted. The finished cells are saved."""


def suggest_choice(word: str, choices: Iterable[str]) -> str:
    """Return a hint for an unknown name: the closest of `choices`, or else a list of them."""
    known = {choice.casefold(): choice for choice in choices}
    if nearest := get_close_matches(word.casefold(), known, n=1):
        return f"Did you mean {known[nearest[0]]!r}?"
    names = list(known.values())
    return f"Choose from {', '.join(names[:30])}{', ...' if len(names) > 30 else ''}."
