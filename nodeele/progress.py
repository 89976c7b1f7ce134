"""The progress callback, and counters that call it."""

from collections.abc import Callable, Iterable, Iterator

# Called with a stage name, the number of completed steps and the total number of steps.
type Progress = Callable[[str, int, int], None]


def ignore_progress(stage: str, completed_count: int, total_count: int) -> None:
    """Discard `stage`, `completed_count` and `total_count`. This is the default callback."""


class ProgressCounter:
    """Counts the completed steps of `stage`, and reports each change to `progress`."""

    def __init__(self, stage: str, total_count: int, progress: Progress) -> None:
        self._stage, self._total_count, self._progress = stage, total_count, progress
        self._completed_count = 0
        progress(stage, 0, total_count)

    def add_steps(self, step_count: int = 1) -> None:
        self._completed_count += step_count
        self._progress(self._stage, self._completed_count, self._total_count)


def track_progress[Item](
    items: Iterable[Item], stage: str, total_count: int, progress: Progress
) -> Iterator[Item]:
    """Yield `items`, and report each as one completed step of `stage`."""
    counter = ProgressCounter(stage, total_count, progress)
    for item in items:
        counter.add_steps()
        yield item
