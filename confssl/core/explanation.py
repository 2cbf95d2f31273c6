"""The result of a sensitivity analysis, as plain tables."""

from dataclasses import dataclass
from typing import Any, Self

import pandas as pd

_TABLE_NAMES = ("shares", "pairs", "curves")


@dataclass(frozen=True)
class Explanation:
    """Which options affect a target, and how. In each table, `low` and `high` bound a 90% interval.

    Attributes
    ----------
    shares : DataFrame with the columns option, share, low, high and note
        Each option's total-effect index, largest first: the fraction of the target's variance that remains when all
        other options are fixed. An interaction counts for each of its options, so shares may sum to more than 1.
        A variable without a share has a `note` that gives the reason.
    pairs : DataFrame with the columns option, other, share, low and high
        The total interaction index of each pair of the leading options, largest first.
    curves : DataFrame with the columns option, level, predicted, low and high
        The partial dependence of the target on each leading option. The interval is that of the level's difference
        from the curve's mean.
    log : bool
        Whether the variance is that of the target's logarithm.
    """

    shares: pd.DataFrame
    pairs: pd.DataFrame
    curves: pd.DataFrame
    log: bool = False

    def to_frame(self) -> pd.DataFrame:
        """Concatenate the three tables into one, whose column `kind` is option, pair or curve."""
        tables = {"option": self.shares, "pair": self.pairs, "curve": self.curves}
        frame = pd.concat([table.assign(kind=kind) for kind, table in tables.items() if len(table)], ignore_index=True)
        return frame.reindex(columns=["kind", "option", "other", "level", "share", "predicted", "low", "high", "note"])

    def to_dict(self) -> dict[str, Any]:
        """Convert to JSON-serialisable values, with None in place of NaN."""
        tables = {name: getattr(self, name).astype(object) for name in _TABLE_NAMES}
        columns = {name: table.where(table.notna(), None).to_dict("list") for name, table in tables.items()}
        return {"log": self.log} | columns

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        shares, pairs, curves = (pd.DataFrame(stored[name]) for name in _TABLE_NAMES)
        return cls(shares, pairs, curves, stored["log"])
