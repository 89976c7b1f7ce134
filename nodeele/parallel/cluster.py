"""Task execution on a Dask cluster.

The client is used directly because joblib's Dask backend neither verifies the workers' version
nor cancels a running task.
"""

import asyncio
import logging
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from pkgutil import resolve_name
from typing import Any

from nodeele.errors import InputError, Parameter
from nodeele.parallel import local
from nodeele.version import __version__

try:
    import dask
    import distributed
except ImportError as error:
    raise InputError(
        t"{Parameter('scheduler')} requires the extra `dask`: {error.name} is not installed. "
        t'In a clone of nodeele, run `uv sync --inexact --extra dask` or `pip install ".[dask]"`.'
    ) from error

_CONNECT_TIMEOUT_SECONDS, _NO_WORKER_TIMEOUT_SECONDS = 10, 60
_VERSION_REFERENCE = "nodeele.version:__version__"
_INSTALL_HINT = f"Install nodeele {__version__} with the extra `dask` on the scheduler and workers."
_WORKER_LOCK = threading.Lock()


@contextmanager
def connect_cluster(address: str) -> Iterator[DaskCluster]:
    """Connect to the scheduler at `address`, or raise `InputError` if it is unreachable."""
    # Dask would log the errors below again, with tracebacks.
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    # Shared data is submitted as a task, since scattered data is lost with its worker.
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}):
        try:
            if not address.strip():
                raise ValueError("the scheduler address is an empty string")
            # A notebook's main thread already runs an event loop.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(asyncio.run, _probe_scheduler(address)).result()
            client = distributed.Client(
                address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False
            )
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise InputError(
                f"Cannot connect to Dask scheduler {address!r} ({str(error) or 'no response'})."
                " Pass the address that `dask scheduler` prints, as in tcp://HOST:8786."
            ) from error
        with client:
            yield DaskCluster(client, address)


async def _probe_scheduler(address: str) -> None:
    """Handshake with `address`, since a client blocks forever on an open but silent port."""
    connection_arguments = distributed.Security().get_connection_args("client")
    async with asyncio.timeout(_CONNECT_TIMEOUT_SECONDS):
        await (await distributed.comm.connect(address, **connection_arguments)).close()


class DaskCluster:
    """A Dask client whose scheduler and workers run the same nodeele version as this process."""

    def __init__(self, client: Any, address: str) -> None:
        self._client, self._address = client, address
        try:
            versions = client.run(resolve_name, _VERSION_REFERENCE)
            versions["The scheduler"] = client.run_on_scheduler(resolve_name, _VERSION_REFERENCE)
        except ImportError as error:
            raise InputError(f"The cluster cannot import {error.name}. {_INSTALL_HINT}") from error
        for node_name, version in versions.items():
            if version != __version__:
                raise InputError(f"{node_name} runs nodeele version {version}. {_INSTALL_HINT}")

    def map_items(
        self, function: Callable[[Any], Any], items: Sequence[Any], is_exclusive: bool
    ) -> Iterator[Any]:
        """Yield `function(item)` for each of `items`. Dask reschedules a failed worker's tasks."""
        client, futures = self._client, deque[Any]()
        try:
            payload = client.submit(bytes, pickle.dumps(function), pure=False)
            settings = {"payload": payload, "is_exclusive": is_exclusive, "version": __version__}
            futures += client.map(
                _run_worker_task, list(map(pickle.dumps, items)), pure=False, **settings
            )
            while futures:
                yield self._wait_for_result(futures[0])
                futures.popleft()
        except distributed.KilledWorker as error:
            raise ChildProcessError(
                "Multiple Dask workers crashed on the same task, possibly out of memory. Restart "
                "them with a higher --memory-limit."
            ) from error
        except CancelledError as error:
            raise self._build_connection_error() from error
        finally:
            if futures and client.scheduler is not None:
                client.cancel(list(futures))

    def _wait_for_result(self, future: Any) -> Any:
        last_worker_time = time.monotonic()
        while True:
            try:
                return future.result(timeout=1)
            except TimeoutError:
                if future.status == "error":
                    raise
            if self._client.scheduler is None:
                raise self._build_connection_error()
            if self._client.nthreads():
                last_worker_time = time.monotonic()
            elif time.monotonic() - last_worker_time > _NO_WORKER_TIMEOUT_SECONDS:
                raise ConnectionError(
                    f"The scheduler at {self._address} has 0 workers after a timeout of "
                    f"{_NO_WORKER_TIMEOUT_SECONDS} seconds. Start workers: dask worker "
                    f"{self._address} --nworkers=-1 --nthreads 1"
                )

    def _build_connection_error(self) -> ConnectionError:
        return ConnectionError(f"The connection to the scheduler at {self._address} was lost.")


def _run_worker_task(item: bytes, payload: bytes, is_exclusive: bool, version: str) -> Any:
    """Apply the pickled function `payload` to `item` on a worker, after verifying `version`."""
    if version != __version__:
        raise InputError(f"The worker's nodeele version is {__version__}, expected {version}.")
    worker = distributed.get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    local.set_cancellation_check(lambda: task.state == "cancelled")
    try:
        with local.MAX_JOBS.set(1):
            with _WORKER_LOCK:
                function = local.unpickle_function(payload)
                if is_exclusive:
                    return function(pickle.loads(item))
                # SciPy has a BLAS of its own. Loaded later, it would start with all cores, and the
                # next task would change its thread count during another thread's call.
                import_module("scipy.linalg")
                # The limit is not restored, since other threads may be running tasks.
                local.limit_blas_threads()
            return function(pickle.loads(item))
    except InputError as error:
        raise InputError("Task failed on a Dask worker: ", *error.args) from error
    finally:
        local.set_cancellation_check()
