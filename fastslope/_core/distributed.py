"""Agreement between the processes of a distributed run."""

from collections.abc import Callable

from fastslope._core import checks

AllReduce = Callable[[float], float]


def check_all_reduce(all_reduce: AllReduce | None) -> None:
    if all_reduce is not None and not callable(all_reduce):
        raise TypeError(f"all_reduce must be callable, got {type(all_reduce).__name__}")


class Ranks:
    """Turns each rank's loss into the same mean on all, so that they all decide alike."""

    def __init__(self, all_reduce: AllReduce) -> None:
        check_all_reduce(all_reduce)
        self.all_reduce = all_reduce
        self._size = 0.0

    def mean(self, loss: float) -> float:
        """Not finite if any rank's loss is not. Every rank must call it at the same point."""
        self._size = self._size or self._sum(1.0)
        return self._sum(loss) / self._size

    def _sum(self, value: float) -> float:
        return checks.number("the result of all_reduce", self.all_reduce(value))
