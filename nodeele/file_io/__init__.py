"""Classification and validation of output paths. The submodules protect and write the files."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from nodeele.errors import InputError

type PathLike = str | os.PathLike[str]
STDOUT = "-"
_STDOUT_DESCRIPTOR, _MAX_SYMLINK_DEPTH = 1, 40
# A longer list holds segments.
_MAX_PATHS_IN_LIST = 500


def get_cache_directory() -> Path:
    override = os.environ.get("NODEELE_CACHE")
    return Path(override).expanduser() if override else platformdirs.user_cache_path("nodeele")


def get_descriptor(path: PathLike) -> int | None:
    """Return the file descriptor for a `path` such as `-`, /dev/stdout or /dev/fd/3, or None."""
    if path == STDOUT:
        return _STDOUT_DESCRIPTOR
    link = Path(path).absolute()
    for _ in range(_MAX_SYMLINK_DEPTH):
        link = link.parent.resolve() / link.name
        if match := re.fullmatch(rf"/(?:dev|proc/{os.getpid()})/fd/(\d+)", str(link)):
            return int(match[1])
        if not link.is_symlink():
            break
        link = link.parent / link.readlink()
    return None


def is_stdout(path: PathLike) -> bool:
    return get_descriptor(path) == _STDOUT_DESCRIPTOR


def is_stream(path: PathLike) -> bool:
    """Return whether `path` is a descriptor, pipe or device, which is never replaced."""
    is_special = Path(path).exists() and not Path(path).is_file() and not Path(path).is_dir()
    return is_special or get_descriptor(path) is not None


def is_read_only(path: Path) -> bool:
    # os.access alone is always true for root.
    return not path.stat().st_mode & 0o222 or not os.access(path, os.W_OK)


def find_existing_parent(path: Path) -> Path:
    return next((parent for parent in path.absolute().parents if parent.exists()), path)


def check_parent_directory(path: PathLike) -> None:
    """Raise `InputError` if `path` is invalid, or its directory cannot be written or created."""
    target = Path(path).resolve()
    directory = find_existing_parent(target)
    if not directory.is_dir():
        raise InputError(f"Cannot write {path}: {directory} is a file, not a directory.")
    if not os.access(directory, os.W_OK):
        raise InputError(f"Cannot write {path}: no write permission for {directory}.")
    # Path.exists hides a symlink loop and an overlong name. The file system checks a name's
    # length only in a directory that exists.
    for probe in (Path(path), *(directory / name for name in target.relative_to(directory).parts)):
        try:
            probe.stat()
        except FileNotFoundError:
            continue
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from error


def check_output_path(path: PathLike) -> None:
    """Raise `InputError` if no file can be written at `path`."""
    if is_stream(path):
        return
    if Path(path).is_dir():
        raise InputError(f"Cannot write {path}: it is a directory. Pass a file path.")
    check_parent_directory(path)


def check_outputs(outputs: Iterable[PathLike], inputs: Iterable[PathLike | None]) -> None:
    """Raise `InputError` if one of `outputs` cannot be written, is repeated, or is in `inputs`."""
    input_ids = {_identify_file(path) for path in inputs if path}
    output_ids: set[object] = set()
    for path in outputs:
        file_id = None if path == STDOUT else _identify_file(path)
        # One terminal can be both /dev/stdin and /dev/stdout.
        if file_id in input_ids and not Path(path).is_char_device():
            raise InputError(f"Output path {path} is also an input path. Pass a different path.")
        if (output_id := get_descriptor(path) or file_id) in output_ids:
            raise InputError(f"Two outputs share the path {path}. Pass a separate path for each.")
        output_ids.add(output_id)
        check_output_path(path)


def find_input_files(*arguments: object) -> list[Path]:
    """Return the existing file paths in `arguments`, recursing into lists and mappings."""
    paths = []
    for argument in arguments:
        values = list(argument.values()) if isinstance(argument, Mapping) else argument
        if isinstance(values, str | os.PathLike):
            paths += [Path(values).absolute()] if Path(values).is_file() else []
        elif isinstance(values, list | tuple) and len(values) <= _MAX_PATHS_IN_LIST:
            paths += find_input_files(*values)
    return paths


def _identify_file(path: PathLike) -> object:
    """Return an identity key for `path` that is equal for links and case-insensitive aliases."""
    if Path(path).is_file() and (status := Path(path).stat()).st_ino:
        return status.st_dev, status.st_ino
    return Path(path).resolve()


@contextmanager
def annotate_write_errors(path: PathLike) -> Iterator[None]:
    """Re-raise an `OSError` with `path` in its message, instead of a temporary file name."""
    try:
        yield
    except OSError as error:
        name = "to stdout" if path == STDOUT else path
        raise OSError(error.errno, f"Cannot write {name}: {error.strerror or error}.") from error
