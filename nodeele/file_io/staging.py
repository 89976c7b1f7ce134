"""Locked temporary directories beside the outputs, and the cleanup after a killed process.

The locks are OS file locks, which are released on process exit. Importing filelock or
portalocker would add 60 ms to every command.
"""

import ctypes
import hashlib
import os
import platform
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from nodeele.errors import InputError
from nodeele.file_io import PathLike, annotate_write_errors

# Holds a replaced output, under its own name, between the two renames that replace it.
BACKUP_DIRECTORY = "backup"
_PREFIX, _LOCK_FILE = ".nodeele-", "lock"
# A network file system may not share locks between hosts, and 0.5.0 took none.
_STALE_AFTER_SECONDS = 24 * 3600
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def create_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield a temporary directory in `parent`, on the same file system for atomic renames."""
    remove_abandoned_staging(parent)
    with _lock_directory(Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))) as directory:
        yield directory


@contextmanager
def reserve_output(path: PathLike) -> Iterator[None]:
    """Lock the output `path`, or raise `InputError` if another process holds the lock."""
    target = Path(path).resolve()
    name_digest = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]
    directory = target.with_name(_PREFIX + name_digest)
    with annotate_write_errors(path):
        directory.mkdir(parents=True, exist_ok=True)
    busy_message = f"Another process holds the lock on {path}. Retry, or pass a different path."
    with _lock_directory(directory, busy_message):
        yield


@contextmanager
def _lock_directory(directory: Path, busy_message: str = "") -> Iterator[Path]:
    """Lock `directory`, and delete it on exit. Raise `InputError(busy_message)` if it is locked."""
    is_owner = True
    try:
        with (directory / _LOCK_FILE).open("ab", buffering=0) as file:
            # Some file systems have no locks.
            with suppress(OSError):
                is_owner = _try_lock(file) or not busy_message
            if not is_owner:
                raise InputError(busy_message)
            # On a full disk, the write that fails next names the output.
            with suppress(OSError):
                file.truncate(0)
                file.write(platform.node().encode())
            yield directory
    finally:
        if is_owner:
            _restore_and_remove(directory)


def _try_lock(file: BinaryIO) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            file.seek(0)
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError, PermissionError:
        return False
    return True


def remove_abandoned_staging(parent: Path) -> None:
    """Delete stale staging directories in `parent`, after restoring their backup files."""
    for directory in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if _is_abandoned(directory):
                _restore_and_remove(directory)


def _is_abandoned(directory: Path) -> bool:
    if directory.is_symlink() or not directory.is_dir():
        return False
    is_stale = time.time() - directory.stat().st_mtime > _STALE_AFTER_SECONDS
    if not (directory / _LOCK_FILE).exists():
        # In `old`, 0.5.0 may have left the only copy of a model.
        has_temporary_name = len(directory.name) == len(_PREFIX) + 8
        return is_stale and has_temporary_name and not (directory / "old").exists()
    with (directory / _LOCK_FILE).open("r+b") as file:
        return _try_lock(file) and (is_stale or file.read() == platform.node().encode())


def _restore_and_remove(directory: Path) -> None:
    for backup in directory.glob(f"{BACKUP_DIRECTORY}/*"):
        if not (target := directory.parent / backup.name).exists():
            backup.rename(target)
    # A read-only directory's files cannot be deleted.
    for subdirectory, _, _ in directory.walk():
        with suppress(OSError):
            subdirectory.chmod(0o700)
    shutil.rmtree(directory, ignore_errors=True)


def exchange_paths(first: Path, second: Path) -> bool:
    """Atomically swap the paths `first` and `second`. Return False if that is unsupported."""
    names = os.fsencode(first), os.fsencode(second)
    libc = None if sys.platform == "win32" else ctypes.CDLL(None)
    if rename := getattr(libc, "renameat2", None):
        return rename(_AT_FDCWD, names[0], _AT_FDCWD, names[1], _RENAME_EXCHANGE) == 0
    # On macOS, where RENAME_SWAP has the same value.
    if rename := getattr(libc, "renamex_np", None):
        return rename(*names, _RENAME_EXCHANGE) == 0
    return False
