"""Reading of plain or gzipped text files, with a size limit."""

import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nodeele.errors import InputError, Parameter
from nodeele.file_io import PathLike

MAX_BYTES = 1_000_000_000
_BLOCK_BYTES = 1 << 24
_NON_WHITESPACE = re.compile(r"\S")


def is_gzipped(path: PathLike) -> bool:
    return Path(path).suffix.lower() == ".gz"


def get_format_suffix(path: PathLike) -> str:
    """Return the lower-case suffix of `path`, ignoring a final `.gz`."""
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


def require_file_size(byte_count: int, path: PathLike) -> None:
    if byte_count > MAX_BYTES:
        raise InputError(
            f"The uncompressed size of {path} exceeds the limit of {MAX_BYTES:,} bytes. "
            "Split it into several files."
        )


@contextmanager
def wrap_read_errors(path: PathLike) -> Iterator[None]:
    """Raise an I/O or decompression error of the block as an `InputError` that names `path`."""
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {reason}.") from error


def read_text(path: PathLike, encoding: str | None = None) -> str:
    """Return the content of `path` without a BOM, decoded with `encoding` or else as UTF-8.

    Raises:
        InputError: The file is unreadable, larger than `MAX_BYTES` or not valid in `encoding`.
    """
    content = bytearray()
    with wrap_read_errors(path):
        require_file_size(Path(path).stat().st_size, path)
        with gzip.open(path) if is_gzipped(path) else Path(path).open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                content += block
                require_file_size(len(content), path)
    try:
        return content.decode(encoding or "utf-8").removeprefix("\ufeff")
    except UnicodeError as error:
        raise InputError(
            t"{path} is not {encoding or 'UTF-8'} text. Save it as UTF-8, or pass its encoding, "
            t"as in {Parameter('encoding', 'cp1253')} or {Parameter('encoding', 'utf-16')}."
        ) from error
    except LookupError as error:
        raise InputError(t"{Parameter('encoding', encoding)} is not a known encoding.") from error


def iterate_nonblank_lines(text: str, first_number: int = 1) -> Iterator[tuple[int, str]]:
    """Yield each nonblank line with its number. A run of blank lines is skipped in one step."""
    line_end, offset, number = "\n" if "\n" in text else "\r", 0, first_number
    while match := _NON_WHITESPACE.search(text, offset):
        start = text.rfind(line_end, offset, match.start()) + 1
        number += text.count(line_end, offset, start)
        if (offset := text.find(line_end, start)) < 0:
            offset = len(text)
        yield number, text[start:offset].rstrip("\r")


def read_file_lines(path: PathLike, encoding: str | None = None) -> list[str]:
    """Return the lines of `path`, split at LF. `str.splitlines` would also split at U+2028."""
    text = read_text(path, encoding)
    if "\n" not in text and "\r" in text.strip():
        raise InputError(f"{path} has CR line endings. Save it with LF or CRLF.")
    return text.removesuffix("\n").split("\n") if text else []
