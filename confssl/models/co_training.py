"""Co-training (Blum and Mitchell, COLT 1998)."""

import numpy as np

from confssl.models.base import fill_docstring
from confssl.models.ensemble.curves import fit_curves
from confssl.models.preprocessing.rows import EncodedRows
from confssl.models.rounds import SemiSupervised


@fill_docstring
class CoTraining(SemiSupervised):
    """Learners that each see a subset of the variables, called a view, select and label pool rows for one another.

    The views are those of `knowledge`, or else two of about equal influence. No view can predict well alone,
    so the final model is fitted to every variable, and to the rows that any view selected.

    Parameters
    ----------
    {learner_parameter}
    {semi_supervised_sections}
    """

    def _views(self, real: EncodedRows) -> list[np.ndarray]:
        names = self.encoding_.names
        views = [[names.index(name) for name in view] for view in self.knowledge_.views]
        if not views:
            ranking = np.argsort(-fit_curves(self.encoding_, real).compute_influence(real.x), kind="stable")
            # The order 1, 2, 2, 1, ... balances the views' influence better than alternation does.
            in_first = np.isin(np.arange(len(ranking)) % 4, (0, 3))
            views = [ranking[in_first].tolist(), ranking[~in_first].tolist()]
        return [np.flatnonzero(np.isin(self.encoding_.variable_indices, view)) for view in views if view]
