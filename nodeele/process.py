"""Process-wide settings: garbage collection, exit behaviour, imports and environment."""

import atexit
import gc
import os
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module

_PARENT_POLL_SECONDS = 0.5
_MAX_HUB_TIMEOUT_SECONDS = 86_400
_is_owned_process = False


def configure_owned_process() -> None:
    """Configure a dedicated nodeele process (CLI or worker). Library calls must not invoke this."""
    global _is_owned_process
    _is_owned_process = True
    # Importing and reading allocate millions of objects, few of them garbage.
    gc.set_threshold(100_000, 20, 100)


def exit_without_joining_threads(status: int) -> None:
    """Run the exit handlers, and exit with `status` without joining any thread."""
    atexit._run_exitfuncs()
    with suppress(OSError):
        sys.stderr.flush()
    os._exit(status)


def override_native_exit_status(status: int) -> None:
    """Override the code of C's `exit` with `status`. OpenBLAS calls `exit(1)` when out of memory.

    Python ends through `exit` too, so the caller must end with `exit_without_joining_threads`.
    """
    if sys.platform != "win32":
        import ctypes

        libc = ctypes.CDLL(None)
        if register := getattr(libc, "__cxa_atexit", None):
            register(libc._exit, ctypes.c_void_p(status), None)


def exit_with_parent(parent_pid: int) -> None:
    """Start a thread that exits this process when the process `parent_pid` terminates."""

    def watch_parent() -> None:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(parent_pid)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_PARENT_POLL_SECONDS)
        os._exit(0)

    import psutil

    threading.Thread(target=watch_parent, daemon=True).start()


def import_without_dependencies(module_name: str, *dependency_names: str) -> None:
    """Import `module_name`. In a CLI or worker process, block the unloaded `dependency_names`."""
    if not _is_owned_process:
        return
    hidden = [name for name in dependency_names if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        with suppress(ImportError):
            import_module(module_name)
    finally:
        for name in hidden:
            del sys.modules[name]


def cap_hub_timeouts() -> None:
    """Cap the Hugging Face client's timeouts, which it reads from the environment on import.

    httpcore2 2.19 passes the timeout of a slow connection to epoll, which raises `OverflowError`
    above 24 days.
    """
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        if (value := os.environ.get(name, "")).isdecimal():
            os.environ[name] = str(min(int(value), _MAX_HUB_TIMEOUT_SECONDS))
