"""The SQLite key-value store."""

import sqlite3
from contextlib import closing

import pytest

from nodeele.cache import KeyValueStore


def test_get_entries_returns_stored_keys_across_query_batches(tmp_path):
    entries = {str(index).encode(): bytes([index % 256]) for index in range(1200)}
    KeyValueStore(tmp_path / "store").put_entries(entries)
    assert KeyValueStore(tmp_path / "store").get_entries([b"absent", *entries]) == entries


def test_put_entries_evicts_least_recently_used_above_max_bytes(tmp_path):
    store = KeyValueStore(tmp_path / "store", max_bytes=1_000_000)
    for batch in range(20):
        store.put_entries({f"{batch}.{index}".encode(): bytes(1700) for index in range(100)})
        assert store.get_entries([b"0.0"]) and store.path.stat().st_size <= 1_000_000
    assert list(store.get_entries([b"1.0", b"19.99"])) == [b"19.99"]


def test_put_entries_terminates_if_empty_schema_exceeds_max_bytes(tmp_path):
    store = KeyValueStore(tmp_path / "store", max_bytes=1)
    store.put_entries({b"key": b"value"})
    assert store.get_entries([b"key"]) == {}


def test_unrecognised_database_is_rejected_and_unmodified(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "store")) as connection:
        connection.execute("CREATE TABLE invoices (amount)")
    content = path.read_bytes()
    with pytest.raises(sqlite3.DatabaseError, match="foreign database schema"):
        KeyValueStore(path).put_entries({b"key": b"value"})
    assert path.read_bytes() == content
