"""The SQLite key-value store used by the encoder's cache and the journal of `qe score`."""

import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

_LOCK_TIMEOUT_SECONDS = 30
_KEYS_PER_QUERY = 500
_SCHEMA = """
PRAGMA page_size = 16384;
PRAGMA auto_vacuum = FULL;
CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, used INTEGER, value BLOB);
CREATE INDEX IF NOT EXISTS by_use ON entries (used);
"""
# A journal of 0.5.0 has a table `nodeele`, whose keys hash that version and so never match.
_SELECT_FOREIGN_TABLE = "SELECT 1 FROM sqlite_master WHERE tbl_name NOT IN ('entries', 'nodeele')"
_SELECT_BYTE_COUNT = """
SELECT (page_count - freelist_count) * page_size
FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""
_EVICT_OLDEST = "DELETE FROM entries WHERE key IN (SELECT key FROM entries ORDER BY used LIMIT 50)"


@dataclass(frozen=True)
class KeyValueStore:
    """A persistent key-value store of bytes, with concurrent access by several processes.

    Each call is one transaction, and raises `sqlite3.Error` or `OSError` if the file is unusable
    or is another program's database.

    Attributes:
        path: The database file. The first call creates it in an existing directory.
        max_bytes: The file size above which the least recently used entries are evicted, or None.
    """

    path: Path
    max_bytes: int | None = None

    def get_entries(self, keys: Iterable[bytes]) -> dict[bytes, bytes]:
        """Return the value of each of `keys` that the store contains."""
        entries: dict[bytes, bytes] = {}
        with self._open_transaction() as connection:
            for batch in batched(keys, _KEYS_PER_QUERY, strict=False):
                condition = f"WHERE key IN ({','.join('?' * len(batch))})"
                if self.max_bytes is not None:
                    statement = f"UPDATE entries SET used = ? {condition}"
                    connection.execute(statement, [time.time_ns(), *batch])
                statement = f"SELECT key, value FROM entries {condition}"
                entries.update(connection.execute(statement, batch))
        return entries

    def put_entries(self, entries: Mapping[bytes, bytes]) -> None:
        """Insert or replace `entries`, and evict old entries above `max_bytes`."""
        rows = [(key, time.time_ns(), value) for key, value in entries.items()]
        with self._open_transaction() as connection:
            connection.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?, ?)", rows)
            while (
                self.max_bytes is not None
                and connection.execute(_SELECT_BYTE_COUNT).fetchone()[0] > self.max_bytes
                and connection.execute(_EVICT_OLDEST).rowcount
            ):
                pass

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        connection = sqlite3.connect(self.path, timeout=_LOCK_TIMEOUT_SECONDS)
        with closing(connection), connection:
            if connection.execute(_SELECT_FOREIGN_TABLE).fetchone():
                raise sqlite3.DatabaseError(f"{self.path} has a foreign database schema")
            connection.executescript(_SCHEMA)
            yield connection
