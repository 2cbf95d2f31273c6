"""The base classes of models and readers. The types from `confssl.config` are left open, as it imports this package."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from pydantic import BaseModel
lazy import dask.dataframe as dd

from confssl.core.cells import Cell, Coordinates
from confssl.core.steps import DataStep, Step
lazy from confssl.core.metrics import Metric

Kind = Literal["jobs", "measurements"]
BLOCKSIZE = 32_000_000


@dataclass(frozen=True)
class Shared[SpecT]:
    """The inputs and steps that the models of one repeat of one data set share."""

    spec: SpecT
    data: DataStep
    seed: int
    metrics: Sequence[Metric]

    def step(self, name: str, work: Callable[..., Any], *needs: Any, cells: Sequence[Cell] = ()) -> Step:
        """Create a step that calls `work` with the results of `needs`. With `cells`, `work` returns their outcomes."""
        return Step(name, self.data.dataset, work, needs, tuple(cells))


class Model[SpecT: BaseModel](ABC):
    """Lists a model's cells, and the steps that compute them. A subclass must implement `steps`."""

    name: str
    rivals: tuple[str, ...] = ()
    """The models against which it is tested, in addition to those of the study and of the matrix."""
    scored: bool = True
    """False if its cells only collect detail for the report."""
    definitions: tuple[Any, ...] = ()
    """The `[estimators]` tables of the user's classes on which it depends."""
    packages: Sequence[str] = ()
    """The optional packages on which it depends, whose versions a run records."""

    def variants(self, spec: SpecT) -> Iterable[Coordinates]:
        """Return the coordinates of its cells within one repeat."""
        return [{}]

    def declared(self, spec: SpecT) -> Coordinates | None:
        """Return the primary setting: the variant on which claims are based. It depends on the matrix alone."""
        return next(iter(self.variants(spec))) if self.scored else None

    def details(self, spec: SpecT) -> Iterable[Model[SpecT]]:
        """Return the unscored models that collect detail on this one."""
        return ()

    def settings(self, spec: SpecT) -> object:
        """Return the values of the matrix that identify its cells. Other values give other cells."""
        return spec.model_dump(exclude={"datasets", "repeats", "models", "against", "metrics"})

    def inputs(self, spec: SpecT) -> object:
        """Return any further values that must be unchanged for its stored cells to be reused."""
        return None

    @abstractmethod
    def steps(self, shared: Any, cells: Sequence[Cell]) -> Iterable[Step]:
        """Return the steps that compute these cells of one repeat. `shared` is the study's subclass of `Shared`."""


class Reader(ABC):
    """Reads a data set's file or directory as a Dask dataframe. A subclass sets `kind` and implements `scan`.

    Parameters
    ----------
    blocksize : int
        Bytes per partition.
    label : str
        The name of its tasks on the dashboard.
    cache : ParseCache or None
        Where `confssl.data.io.partitions.partitioned` may store parsed partitions.
    """

    kind: ClassVar[Kind]
    keys: ClassVar[Collection[str]] = ()
    """The format-specific keys of the data set configuration that this reader uses."""
    joins_files: ClassVar[bool] = False
    """For jobs, whether `scan` also accepts a pattern or a list. Otherwise it is called once per file."""
    computed_from: ClassVar[Mapping[str, Collection[str]] | None] = None
    """For jobs, the fields from which each field is computed. The default is the union over the built-in formats."""

    def __init__(self, blocksize: int = BLOCKSIZE, label: str = "read", cache: Any = None) -> None:
        self.blocksize, self.label, self.cache = blocksize, label, cache

    @classmethod
    def sources(cls, card: Any) -> Mapping[str, Collection[str]] | None:
        """Return `computed_from`. A format in which it depends on the data set configuration overrides this."""
        return cls.computed_from

    @abstractmethod
    def scan(self, url: str, card: Any) -> dd.DataFrame:
        """Return one row per measurement, or per job with `submit_time` and any other columns of `read_swf`.

        `card` is the data set configuration. A reader of jobs may also return a row for each line that is no job,
        with the reason in a column `skipped`.
        """
