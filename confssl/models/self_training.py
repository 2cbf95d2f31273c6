"""Self-training (Yarowsky, ACL 1995)."""

import numpy as np

from confssl.models.base import fill_docstring
from confssl.models.preprocessing.rows import EncodedRows
from confssl.models.rounds import SemiSupervised


@fill_docstring
class SelfTraining(SemiSupervised):
    """In each round, the learner selects the pool rows of which it is most certain, and revises their labels.

    Parameters
    ----------
    {learner_parameter}
    {semi_supervised_sections}
    """

    def _views(self, real: EncodedRows) -> list[np.ndarray]:
        return [np.arange(real.x.shape[1])]
