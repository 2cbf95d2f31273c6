"""Steps: the units of work into which a study divides its cells."""

import sys
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, Protocol
from uuid import uuid4

from confssl.core.cells import Cell


class DelayedValue(Protocol):
    """A `dask.delayed` object, such as one partition of `frame.to_delayed()`."""

    @property
    def key(self) -> Any: ...


@dataclass(frozen=True, eq=False)
class Step:
    """A call of `work` with the results of `needs`. With `cells`, `work` returns a list of their outcomes.

    A dependency is another step or a `Delayed`. `confssl.data.task_graph` turns steps into Dask collections.
    """

    name: str
    """The label of its progress bar on the dashboard."""
    dataset: str
    work: Callable[..., Any]
    needs: tuple[Step | DelayedValue, ...] = ()
    cells: tuple[Cell, ...] = ()
    token: str = field(default_factory=lambda: uuid4().hex, init=False, repr=False)

    @property
    def key(self) -> tuple[str, str]:
        """The key of its task in a Dask graph."""
        return self.name, self.token


@dataclass(frozen=True, eq=False, kw_only=True)
class DataStep[ConfigT = Any](Step):
    """The step whose result is a whole data set."""

    dataset_config: ConfigT
    partitions: tuple[Step, ...] = ()
    """For a job trace, one step per partition. A step that depends only on these never holds the whole trace."""
    related: tuple[DataStep[ConfigT], ...] = ()
    """The data sets that its configuration names as related."""
    _cache: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def get_or_create[T](self, key: Hashable, create: Callable[[], T]) -> T:
        """Return the value cached under `key` for this data set, calling `create` on first use."""
        if key not in self._cache:
            self._cache[key] = create()
        return self._cache[key]


def sort_topologically(steps: Sequence[Step], excluded: Container[Step] = ()) -> list[Step]:
    """Return `steps` and the steps that they depend on, dependencies first. `excluded` steps are not traversed."""
    # Iterative, because a chain of steps can exceed the recursion limit.
    ordered: dict[Step, None] = {}
    stack = [*reversed(steps)]
    while stack:
        if (step := stack.pop()) in ordered or step in excluded:
            continue
        dependencies = (need for need in step.needs if isinstance(need, Step))
        if unvisited := [need for need in dependencies if need not in ordered and need not in excluded]:
            stack += [step, *reversed(unvisited)]
        else:
            ordered[step] = None
    return [*ordered]


@dataclass(frozen=True)
class Timed[T]:
    """A result, and the time that it took to compute."""

    value: T
    seconds: float

    def __sizeof__(self) -> int:
        """Report the size of `value`, which a worker uses to decide when to spill to disk."""
        if isinstance(self.value, dict):
            return sum(map(sys.getsizeof, self.value.values()))
        values = self.value if isinstance(self.value, list | tuple) else [self.value]
        return sum(map(sys.getsizeof, values))


def time_call[T](function: Callable[..., T], *arguments: Any, **keywords: Any) -> Timed[T]:
    """Call `function`, and return its result with the elapsed time."""
    start = perf_counter()
    value = function(*arguments, **keywords)
    return Timed(value, perf_counter() - start)


def group_cells[K: Hashable](cells: Iterable[Cell], key: Callable[[Cell], K]) -> dict[K, tuple[Cell, ...]]:
    """Group `cells` by `key`, in order of first occurrence."""
    groups = defaultdict(list)
    for cell in cells:
        groups[key(cell)].append(cell)
    return {name: tuple(members) for name, members in groups.items()}
