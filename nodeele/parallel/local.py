"""Local task execution: one thread per core runs a task or waits for a worker process.

joblib's `Parallel` cannot run a subset of the tasks in the calling process, which saves the
start-up time and memory of one worker, nor mix threads and processes in one call.
"""

import os
import pickle
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, suppress
from contextvars import ContextVar, copy_context
from functools import cache, lru_cache
from multiprocessing import resource_tracker, util
from typing import Any

from threadpoolctl import threadpool_limits

from nodeele.errors import Parameter
from nodeele.process import configure_owned_process, exit_with_parent

# Libraries read these at load time to size their thread pools.
THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"),
    *("TF_NUM_INTRAOP_THREADS", "RAYON_NUM_THREADS"),
)
MAX_JOBS: ContextVar[int | None] = ContextVar("max_jobs", default=None)
_IDLE_TIMEOUT_SECONDS = 60
_THREAD_STATE = threading.local()
# Each executor has one process, so that processes start and import libraries only on demand.
_IDLE_EXECUTORS: list[Any] = []


if hasattr(os, "register_at_fork"):
    # A forked child does not inherit the executors' manager threads.
    os.register_at_fork(after_in_child=_IDLE_EXECUTORS.clear)


def raise_if_cancelled() -> None:
    """Raise `CancelledError` if the current task is cancelled. Tasks poll this cooperatively."""
    if hasattr(_THREAD_STATE, "is_cancelled") and _THREAD_STATE.is_cancelled():
        raise CancelledError


def set_cancellation_check(is_cancelled: Callable[[], bool] = bool) -> None:
    """Set `is_cancelled` as the predicate that `raise_if_cancelled` polls in this thread."""
    _THREAD_STATE.is_cancelled = is_cancelled


class _ProcessSettings:
    """The BLAS thread limit and warning capture, reference-counted across overlapping runs."""

    def __init__(self) -> None:
        self._lock, self._run_count, self._stack = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._run_count += 1
            if self._run_count == 1:
                self._stack.enter_context(limit_blas_threads())
                # scikit-learn resets the warning filters around each tree, which races between
                # threads and makes it warn about itself. So warnings are captured, then filtered.
                self._warnings = self._stack.enter_context(warnings.catch_warnings(record=True))

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._run_count -= 1
            if self._run_count:
                return
            self._stack.close()
            messages = {str(warning.message): warning.message for warning in self._warnings}
        for text, message in messages.items():
            if "sklearn.utils.parallel" not in text:
                warnings.warn(message, stacklevel=2)


_PROCESS_SETTINGS = _ProcessSettings()


def limit_blas_threads() -> AbstractContextManager[Any]:
    """Limit BLAS to one thread, which avoids oversubscription and makes sums reproducible."""
    return threadpool_limits(1)


@lru_cache(maxsize=1)
def unpickle_function(payload: bytes) -> Callable[[Any], Any]:
    """Unpickle `payload` once per worker, so that its tasks share its data and caches."""
    return pickle.loads(payload)


def release_processes() -> None:
    while _IDLE_EXECUTORS:
        _IDLE_EXECUTORS.pop().shutdown(kill_workers=True)


def map_items(
    function: Callable[[Any], Any],
    items: Sequence[Any],
    uses_process: Sequence[bool],
    worker_count: int,
) -> Iterator[Any]:
    """Yield `function`'s result for each of `items`. An exception cancels the remaining tasks."""
    cancelled, busy_executors, lock = threading.Event(), set(), threading.Lock()
    in_process_slot, context = threading.Lock(), copy_context()
    payload = pickle.dumps(function) if any(uses_process) else b""

    def run_item(item: Any, is_gil_bound: bool) -> Any:
        # This process runs one GIL-bound task itself, since its libraries are already loaded.
        if (has_slot := in_process_slot.acquire(blocking=False)) or not is_gil_bound:
            try:
                return context.copy().run(function, item)
            finally:
                if has_slot:
                    in_process_slot.release()
        with lock:
            raise_if_cancelled()
            process, future = _submit_to_process(payload, item)
            busy_executors.add(process)
        result = future.result()
        with lock:
            raise_if_cancelled()
            busy_executors.remove(process)
            _IDLE_EXECUTORS.append(process)
        return result

    pool = ThreadPoolExecutor(worker_count, initializer=_prepare_thread, initargs=(cancelled,))
    with _PROCESS_SETTINGS:
        try:
            yield from pool.map(run_item, items, uses_process)
        except BrokenExecutor as error:
            raise ChildProcessError(
                "A worker process was killed, possibly by the out-of-memory killer. Retry with "
                f"a lower {Parameter('jobs')} value."
            ) from error
        finally:
            with lock:
                cancelled.set()
                for process in busy_executors:
                    process.shutdown(kill_workers=True)
            # A thread that is importing TensorFlow would keep Ctrl-C waiting for seconds.
            is_interrupted = isinstance(sys.exception(), KeyboardInterrupt)
            pool.shutdown(wait=not is_interrupted, cancel_futures=True)


def _prepare_thread(cancelled: threading.Event) -> None:
    set_cancellation_check(cancelled.is_set)
    # OpenMP's limit is thread-local.
    threadpool_limits(1, "openmp")


def _submit_to_process(payload: bytes, item: Any) -> tuple[Any, Future[Any]]:
    _block_sigint()
    # An idle process may have been killed.
    while _IDLE_EXECUTORS:
        with suppress(BrokenExecutor, IndexError):
            process = _IDLE_EXECUTORS.pop()
            return process, process.submit(_call_pickled_function, payload, item)
    process = _create_executor()
    return process, process.submit(_call_pickled_function, payload, item)


def _block_sigint() -> None:
    """Block SIGINT in this thread. A child inherits the mask, so Ctrl-C prints no traceback."""
    if hasattr(signal, "pthread_sigmask"):
        from joblib.externals.loky.backend import resource_tracker as loky_tracker

        # Starting either tracker would unblock the signal.
        resource_tracker.ensure_running()
        loky_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])


def _create_executor() -> Any:
    from joblib.externals.loky import ProcessPoolExecutor

    _register_exit_cleanup(os.getpid())
    return ProcessPoolExecutor(
        1,
        timeout=_IDLE_TIMEOUT_SECONDS,
        initializer=_prepare_process,
        initargs=(os.getpid(),),
        env=dict.fromkeys(THREAD_VARIABLES, "1"),
    )


@cache
def _register_exit_cleanup(pid: int) -> None:
    """Register the exit finaliser once per `pid`, since a forked child does not inherit it.

    A worker of the caller's pool joins its children at exit, and would wait for their idle
    timeout. The priority is above that of the queues, which the shutdown still needs.
    """
    util.Finalize(None, release_processes, exitpriority=100)


def _prepare_process(parent_pid: int) -> None:
    configure_owned_process()
    exit_with_parent(parent_pid)


def _call_pickled_function(payload: bytes, item: Any) -> Any:
    return unpickle_function(payload)(item)
