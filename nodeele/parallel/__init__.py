"""The `workers` context, and the dispatch of tasks to threads, processes or a Dask cluster."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from enum import Enum, auto
from functools import partial
from itertools import pairwise
from multiprocessing import current_process
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
from threadpoolctl import threadpool_limits

from nodeele.errors import InputError, Parameter
from nodeele.parallel import local
from nodeele.progress import Progress, track_progress

if TYPE_CHECKING:
    from nodeele.parallel.cluster import DaskCluster

# A character of a translation takes a few microseconds.
_MIN_CHARACTERS_PER_PROCESS, _CHARACTERS_PER_TASK = 400_000, 60_000
_CLUSTER: ContextVar[DaskCluster | None] = ContextVar("cluster", default=None)
_DEVICE_NAME: ContextVar[str | None] = ContextVar("device_name", default=None)


class ExecutionMode(Enum):
    """The concurrency mode of a task, which determines how it is scheduled."""

    # The task uses all cores itself, as a pretrained model does, so tasks run sequentially.
    EXCLUSIVE = auto()
    # The task releases the GIL, or shares large arrays with other tasks.
    THREAD = auto()
    # The task holds the GIL, so it runs in a worker process.
    PROCESS = auto()


@contextmanager
def workers(
    jobs: int | None = None, scheduler: str | None = None, device: str | None = None
) -> Iterator[None]:
    """Set `jobs`, `scheduler` and `device` for the calls within a `with` block.

    Results do not depend on `jobs` or `scheduler`. Outside a block, all local cores are used.

    Args:
        jobs: The maximum number of cores, or None or -1 for all.
        scheduler: The address of a Dask scheduler, such as "tcp://HOST:8786".
        device: The torch device for pretrained models, such as "cpu" or "cuda:1". The default is
            a GPU if torch finds one.

    Raises:
        InputError: If `jobs` or `device` is invalid, or `scheduler` is unreachable.
    """
    if jobs is not None and (not isinstance(jobs, Integral) or jobs == 0 or jobs < -1):
        raise InputError(
            t"{Parameter('jobs')} must be a positive integer, or -1 for all cores, not {jobs!r}."
        )
    with ExitStack() as stack:
        if device is not None:
            stack.enter_context(_DEVICE_NAME.set(_parse_device_name(device)))
        stack.enter_context(local.MAX_JOBS.set(None if jobs == -1 else jobs))
        if jobs not in (None, -1):
            stack.enter_context(_limit_library_threads(get_core_count()))
        if scheduler is not None:
            from nodeele.parallel.cluster import connect_cluster

            stack.enter_context(_CLUSTER.set(stack.enter_context(connect_cluster(scheduler))))
        stack.callback(local.release_processes)
        yield


def _parse_device_name(device: object) -> str:
    """Validate the syntax of `device` without the slow torch import. The device may be remote."""
    device_name = str(device).strip().lower()
    if not re.fullmatch(r"cpu|(cuda|mps|xpu)(:(0|[1-9][0-9]?))?", device_name):
        raise InputError(
            t"{Parameter('device')} must be cpu, cuda, mps or xpu, with an optional index as in "
            t"cuda:1, not {device!r}."
        )
    return device_name


def get_device_name() -> str | None:
    """Return the `device` of the enclosing `workers` block, or None for the default device."""
    return _DEVICE_NAME.get()


def has_cluster() -> bool:
    return _CLUSTER.get() is not None


def get_client_device_name() -> str | None:
    """Return the device for the local copy of a model whose inference runs in tasks.

    With a cluster, only the workers need to have the requested device.
    """
    return "cpu" if has_cluster() and get_device_name() else get_device_name()


def _call_on_device(function: Callable[[Any], Any], device_name: str, item: Any) -> Any:
    with _DEVICE_NAME.set(device_name):
        return function(item)


@contextmanager
def _limit_library_threads(thread_count: int) -> Iterator[None]:
    """Limit the thread pools of loaded libraries, and of those that the block loads."""
    previous = {name: os.environ[name] for name in local.THREAD_VARIABLES if name in os.environ}
    os.environ.update(dict.fromkeys(local.THREAD_VARIABLES, str(thread_count)))
    try:
        with threadpool_limits(thread_count):
            yield
    finally:
        for name in local.THREAD_VARIABLES:
            os.environ.pop(name, None)
        os.environ.update(previous)


def get_core_count() -> int:
    """Return `jobs`, capped at the core count of the machine or its container."""
    from joblib import cpu_count

    return min(local.MAX_JOBS.get() or cpu_count(), cpu_count())


def count_tasks_fitting_memory(bytes_per_task: int) -> int:
    """Return the available memory divided by `bytes_per_task`, with a minimum of 1."""
    import psutil

    return max(1, psutil.virtual_memory().available // bytes_per_task)


def run_tasks[Item, Result](
    function: Callable[[Item], Result],
    items: Sequence[Item],
    modes: ExecutionMode | Sequence[ExecutionMode],
    max_workers: int | None = None,
) -> Iterator[Result]:
    """Apply `function` to each of `items` on the selected cores or cluster.

    Args:
        function: A picklable callable. It is unpickled once per worker, so it should hold the
            data that the items share. A task may run twice, so it must have no side effects.
        items: The argument of each task.
        modes: The execution mode of all tasks, or of each.
        max_workers: The maximum number of concurrent local tasks.

    Returns:
        The results, in the order of `items`.
    """
    modes = [modes] * len(items) if isinstance(modes, ExecutionMode) else modes
    is_exclusive = ExecutionMode.EXCLUSIVE in modes
    if device_name := get_device_name():
        # Workers do not inherit context variables.
        function = partial(_call_on_device, function, device_name)
    if cluster := _CLUSTER.get():
        return cluster.map_items(function, items, is_exclusive)
    if is_exclusive or (max_workers == 1 and ExecutionMode.THREAD not in modes):
        return map(function, items)
    if ExecutionMode.PROCESS not in modes:
        # Idle processes hold memory that these tasks may need.
        local.release_processes()
    worker_count = min(get_core_count(), max_workers or len(items), len(items))
    # A daemon process, such as a worker of another pool, cannot have children.
    can_spawn = worker_count > 1 and not current_process().daemon
    uses_process = [can_spawn and mode is ExecutionMode.PROCESS for mode in modes]
    return local.map_items(function, items, uses_process, max(1, worker_count))


def run_chunked_tasks[Item, Result](
    function: Callable[[Sequence[Item]], Result],
    items: Sequence[Item],
    character_counts: Sequence[int],
    stage: str,
    progress: Progress,
) -> list[Result]:
    """Return the result of `function` for each chunk of consecutive `items`, in order.

    `character_counts` has the text length of each item. It sets the chunk sizes, and the number
    of worker processes that amortise their start-up time.
    """
    chunk_indices = np.cumsum(character_counts) // _CHARACTERS_PER_TASK
    starts = np.flatnonzero(np.diff(chunk_indices, prepend=-1))
    chunks = [items[start:end] for start, end in pairwise([*starts, len(items)])]
    max_workers = max(1, sum(character_counts) // _MIN_CHARACTERS_PER_PROCESS)
    results = run_tasks(function, chunks, ExecutionMode.PROCESS, max_workers)
    return list(track_progress(results, stage, len(chunks), progress))


def batch_by_length(lengths: Sequence[int], max_padded_size: int) -> Iterator[list[int]]:
    """Yield non-empty batches of indices into `lengths`, longest first.

    A batch's size times its greatest length is at most `max_padded_size`, unless it has one item.
    """
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        batch_size = max(1, max_padded_size // max(1, lengths[order[start]]))
        yield order[start : start + batch_size]
        start += batch_size
