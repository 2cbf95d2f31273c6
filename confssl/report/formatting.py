"""Formats numbers, p-values and lists for display."""

from collections.abc import Sequence
from math import floor, isfinite, log10

SIGNIFICANCE_LEVEL = 0.05


def round_noise(value: float) -> float:
    """Round to 12 significant digits, so that a mean does not depend on the order of summation."""
    return float(f"{value:.12g}")


def format_number(value: float, digits: int = 3) -> str:
    """Format to `digits` significant digits, with no exponent and no rounding before the decimal point."""
    if not isfinite(value):
        return ""
    value = round_noise(value)
    decimals = max(digits - 1 - floor(log10(abs(value))), 0) if value else 0
    return f"{value:,.{min(decimals, 12)}f}"


def format_count(count: float) -> str:
    return f"{count:,.0f}"


def format_percent(fraction: float, decimals: int = 1) -> str:
    return f"{100 * fraction:.{decimals}f}%"


def format_signed(value: float, digits: int = 1, decimals: int = 1) -> str:
    """Format with a sign, and with more than `decimals` decimals if `digits` significant digits need them."""
    value = round(round_noise(value), 12) + 0.0
    return f"{value:+,.{max(decimals, digits - 1 - floor(log10(abs(value))) if value else 0)}f}"


def format_ratio(value: float) -> str:
    """Format as a factor, with enough digits that only a ratio of 1 is shown as 1."""
    if not 0.001 <= value <= 1000:
        return "under 0.001×" if value < 1 else "over 1,000×"
    candidates = (format_number(value, digits) for digits in range(3, 11))
    return next((text for text in candidates if float(text.replace(",", "")) != 1), "1.00") + "×"


def format_p_value(p: float) -> str:
    """Format to three decimals. A significant value is never rounded up to the significance level."""
    if p < SIGNIFICANCE_LEVEL <= round(p, 3):
        return f"< {SIGNIFICANCE_LEVEL}"
    return "" if not isfinite(p) else "< 0.001" if p < 0.001 else f"{p:.3f}"


def format_p_statement(p: float) -> str:
    """Return text such as "p = 0.020" or "p < 0.001"."""
    text = format_p_value(p)
    return f"p {text}" if text.startswith("<") else f"p = {text}"


def format_quantity(count: int, noun: str) -> str:
    """Return text such as "1 repeat" or "5 repeats"."""
    return f"{count} {noun}{'s' * (count != 1)}"


def join_names(names: Sequence[str]) -> str:
    """Return text such as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
