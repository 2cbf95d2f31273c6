"""Test doubles of tuners."""

import numpy as np

from confssl.core.errors import InputError
from confssl.models.tuner import RandomSearch


class InOrder:
    """Asks for the candidates in order, or in reverse."""

    def __init__(self, candidates, goal, backwards=False):
        self.rows = iter(candidates.index[::-1] if backwards else candidates.index)
        self.candidates = candidates

    def ask(self):
        return self.candidates.loc[[next(self.rows)]]

    def tell(self, rows, values):
        pass


class Faulty(RandomSearch):
    """Violates the protocol after it has been told two rows."""

    def __init__(self, candidates, goal, random_state, fault):
        super().__init__(candidates, goal, random_state)
        self.fault, self.told = fault, []

    def ask(self, count):
        if len(self.told) < 2:
            return super().ask(count)
        if self.fault == "raising":
            raise InputError("no")
        return {
            "twice": lambda: self.told[0],
            "unknown": lambda: self.told[0].set_axis([10**6]),
            "altered": lambda: RandomSearch.ask(self) + 0.5,
            "many": lambda: RandomSearch.ask(self, 2),
            "none": lambda: RandomSearch.ask(self, 0),
            "nothing": lambda: None,
        }[self.fault]()

    def tell(self, rows, values):
        self.told.append(rows)


class Mutating(RandomSearch):
    """Overwrites its inputs in place."""

    def __init__(self, candidates, goal, random_state):
        super().__init__(candidates.copy(), goal, random_state)
        candidates.iloc[:, :] = 0

    def tell(self, rows, values):
        rows.iloc[:, :] = 0
        values[:] = np.nan


class Minimiser(InOrder):
    def __init__(self, candidates):
        super().__init__(candidates, "minimise")
