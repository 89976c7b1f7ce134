"""Overwrite protection: only an unedited output of nodeele is replaced without `force`.

A report embeds its checksum. A table has no checksum field, so the digest of every output is
recorded in the user's cache, which recognises copies, and in an extended attribute of the file,
which outlives the cache. A file with neither is tested by `OutputKind.is_unedited`.
"""

import hashlib
import os
import re
import sqlite3
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from nodeele.errors import InputError, Parameter
from nodeele.file_io import PathLike, get_cache_directory, is_read_only, is_stream

FORCE_HINT = t"Pass a different output path, or {Parameter('force', True)} to overwrite it."
_ATTRIBUTE = "user.nodeele.sha256"
_MAX_RECORDS = 50_000
_BLOCK_BYTES = 1 << 20
_CHECKSUM_LINE = re.compile(rb"^(?:<!--|%) nodeele sha256:([0-9a-f]{64})(?: -->)?\n", re.MULTILINE)


@dataclass(frozen=True)
class OutputKind:
    """An output file type. Without `force`, an output overwrites only a file of the same type."""

    name: str
    # Whether a file that has no record is an unedited output of this kind.
    is_unedited: Callable[[Path], bool] = lambda path: False
    has_checksum: bool = False


def check_replaceable(path: PathLike, kind: OutputKind, force: bool) -> None:
    """Raise `InputError` if writing `path` would overwrite user data, unless `force` is set."""
    file = Path(path)
    if force or is_stream(path) or not file.is_file():
        return
    if is_read_only(file):
        raise InputError(t"{path} is read-only, so it is not overwritten. {FORCE_HINT}")
    if not file.stat().st_size:
        return
    digest, recorded_digests = compute_digest(file, kind), _get_recorded_digests(file)
    if digest in recorded_digests or _query_records(
        "SELECT 1 FROM outputs WHERE digest = ?", digest
    ):
        return
    if kind.has_checksum and has_valid_checksum(file.read_bytes()):
        return
    if recorded_digests or not kind.is_unedited(file):
        raise InputError(
            t"{path} exists and is not an unmodified {kind.name} written by nodeele, so it is "
            t"not overwritten. {FORCE_HINT}"
        )


def compute_digest(path: Path, kind: OutputKind) -> str:
    digest = hashlib.sha256(kind.name.encode())
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(_strip_carriage_returns(block))
    return digest.hexdigest()


def compute_text_digest(content: bytes) -> str:
    return hashlib.sha256(_strip_carriage_returns(content)).hexdigest()


def _strip_carriage_returns(content: bytes) -> bytes:
    # git converts line endings at checkout, which is no edit.
    return content.replace(b"\r", b"")


def add_checksum(text: str, comment_template: str) -> str:
    """Insert a comment line with the digest of `text` before its last line."""
    index = text.rstrip("\n").rfind("\n") + 1
    comment = comment_template.format(f"nodeele sha256:{compute_text_digest(text.encode())}")
    return f"{text[:index]}{comment}\n{text[index:]}"


def has_valid_checksum(content: bytes) -> bool:
    parts = _CHECKSUM_LINE.split(_strip_carriage_returns(content))
    return len(parts) == 3 and parts[1].decode() == compute_text_digest(parts[0] + parts[2])


def record_output(path: Path, digest: str) -> None:
    if sys.platform == "linux":
        with suppress(OSError):
            os.setxattr(path, _ATTRIBUTE, digest.encode())
    with suppress(OSError, sqlite3.Error), _open_records() as connection:
        row = digest, os.fsencode(path)
        row_id = connection.execute("REPLACE INTO outputs VALUES (?, ?)", row).lastrowid or 0
        connection.execute("DELETE FROM outputs WHERE rowid <= ?", [row_id - _MAX_RECORDS])


def is_recorded(path: Path) -> bool:
    """Return whether an output digest is recorded for `path`, regardless of later modification."""
    return bool(_get_recorded_digests(path))


def _get_recorded_digests(path: Path) -> list[str]:
    digests = _query_records(
        "SELECT digest FROM outputs WHERE path = ?", os.fsencode(path.resolve())
    )
    if sys.platform == "linux":
        with suppress(OSError, UnicodeError):
            digests.append(os.getxattr(path, _ATTRIBUTE).decode())
    return digests


def _query_records(statement: str, parameter: str | bytes) -> list[str]:
    # An unusable cache only makes fewer files replaceable.
    with suppress(OSError, sqlite3.Error), _open_records() as connection:
        return [value for (value,) in connection.execute(statement, [parameter])]
    return []


@contextmanager
def _open_records() -> Iterator[sqlite3.Connection]:
    get_cache_directory().mkdir(parents=True, exist_ok=True)
    with (
        closing(sqlite3.connect(get_cache_directory() / "outputs.sqlite")) as connection,
        connection,
    ):
        connection.execute("PRAGMA synchronous = OFF")
        connection.execute(
            "CREATE TABLE IF NOT EXISTS outputs (digest TEXT, path BLOB, UNIQUE (digest, path))"
        )
        yield connection
