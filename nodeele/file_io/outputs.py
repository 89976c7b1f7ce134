"""Transactional output: staged files replace their targets on commit, or are rolled back."""

import io
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nodeele.errors import escape_control_characters
from nodeele.file_io import (
    PathLike,
    annotate_write_errors,
    check_output_path,
    find_existing_parent,
    get_descriptor,
    is_stdout,
    is_stream,
)
from nodeele.file_io.ownership import OutputKind, check_replaceable, compute_digest, record_output
from nodeele.file_io.staging import BACKUP_DIRECTORY, create_staging_directory, exchange_paths


class _StagedOutput:
    """A file or directory that is written in a staging directory, and then moved to `target`."""

    def __init__(
        self, output: PathLike, check_target: Callable[[], None], stack: ExitStack
    ) -> None:
        self.output, self.check_target = output, check_target
        self.target = Path(output).resolve()
        staging = stack.enter_context(create_staging_directory(find_existing_parent(self.target)))
        self.path, self._backup = staging / "new", staging / BACKUP_DIRECTORY / self.target.name
        self.digest = ""
        self._status: os.stat_result | None = None

    def replace_target(self, needs_rollback: bool) -> None:
        self.target.parent.mkdir(parents=True, exist_ok=True)
        if has_target := self.target.exists():
            if self.target.is_dir() != self.path.is_dir():
                raise FileExistsError(f"two outputs share the path {self.target}")
            shutil.copymode(self.target, self.path)
        if needs_rollback:
            self._status = self.path.stat()
        if has_target and (needs_rollback or self.path.is_dir()):
            if exchange_paths(self.path, self.target):
                return
            self._backup.parent.mkdir()
            self.target.rename(self._backup)
        self.path.replace(self.target)

    def restore_target(self) -> None:
        """Roll back `replace_target`. The staging directory's cleanup restores any backup."""
        if self._status is None or not os.path.samestat(self._status, self.target.stat()):
            return
        if self.path.exists():
            exchange_paths(self.path, self.target)
        else:
            self.target.rename(self.path)


@dataclass
class _Transaction:
    stack: ExitStack
    outputs: list[_StagedOutput] = field(default_factory=list)
    streams: list[tuple[PathLike, bytes]] = field(default_factory=list)

    def commit_outputs(self) -> None:
        for staged in self.outputs:
            # A file may have been edited while the run worked.
            staged.check_target()
        try:
            # A stream cannot be rolled back, so it goes first.
            for path, content in self.streams:
                with _open_stream(path) as stream:
                    stream.write(content)
        except BrokenPipeError:
            # A reader that stops early, as `head` does, is no reason to discard the files.
            self._replace_targets()
            raise
        self._replace_targets()

    def _replace_targets(self) -> None:
        try:
            for staged in self.outputs:
                with annotate_write_errors(staged.output):
                    staged.replace_target(needs_rollback=len(self.outputs) > 1)
        except BaseException:
            for staged in reversed(self.outputs):
                with suppress(OSError):
                    staged.restore_target()
            raise
        for staged in self.outputs:
            if staged.digest:
                record_output(staged.target, staged.digest)


_TRANSACTION: ContextVar[_Transaction | None] = ContextVar("transaction", default=None)


@contextmanager
def begin_output_transaction() -> Iterator[_Transaction]:
    """Commit all staged outputs on exit, or none on an exception. Nested calls share one commit."""
    if transaction := _TRANSACTION.get():
        yield transaction
        return
    with ExitStack() as stack:
        transaction = _Transaction(stack)
        stack.enter_context(_TRANSACTION.set(transaction))
        yield transaction
        transaction.commit_outputs()


@contextmanager
def open_output(path: PathLike, kind: OutputKind, force: bool = False) -> Iterator[Any]:
    """Yield a temporary binary file that atomically replaces `path` on commit."""
    if is_stream(path):
        if transaction := _TRANSACTION.get():
            yield (buffer := io.BytesIO())
            transaction.streams.append((path, buffer.getvalue()))
        else:
            with _open_stream(path) as stream:
                yield stream
        return
    check_output_path(path)
    with begin_output_transaction() as transaction, annotate_write_errors(path):
        staged = _StagedOutput(
            path, lambda: check_replaceable(path, kind, force), transaction.stack
        )
        with _open_staged_file(staged.path) as file:
            yield file
        staged.digest = compute_digest(staged.path, kind)
        transaction.outputs.append(staged)


def write_bytes(path: PathLike, content: bytes, kind: OutputKind, force: bool = False) -> None:
    with open_output(path, kind, force) as file:
        file.write(content)


def write_directory(
    path: PathLike, files: Mapping[str, bytes], check_target: Callable[[], None]
) -> None:
    """Atomically replace the directory `path` with `files`, unless `check_target` raises."""
    with begin_output_transaction() as transaction, annotate_write_errors(path):
        staged = _StagedOutput(path, check_target, transaction.stack)
        staged.path.mkdir()
        for name, content in files.items():
            with _open_staged_file(staged.path / name) as file:
                file.write(content)
        transaction.outputs.append(staged)


@contextmanager
def _open_staged_file(path: Path) -> Iterator[Any]:
    with path.open("wb") as file:
        yield file
        # Some file systems report a full disk only now.
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def _open_stream(path: PathLike) -> Iterator[Any]:
    with annotate_write_errors(path):
        # Opening /dev/fd/N by its name would truncate the file behind it.
        descriptor = get_descriptor(path)
        with (
            nullcontext(sys.stdout.buffer)
            if is_stdout(path)
            else open(path if descriptor is None else os.dup(descriptor), "wb")  # noqa: PTH123
        ) as stream:
            if stream.isatty():
                yield (buffer := io.BytesIO())
                text = buffer.getvalue().decode(errors="replace")
                stream.write(escape_control_characters(text).encode())
            else:
                yield stream
            stream.flush()
