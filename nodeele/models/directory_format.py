"""The directory format of models and estimators: a validated manifest, arrays and a card."""

import hashlib
import io
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import MISSING, dataclass, fields, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Union, get_args, get_origin, get_type_hints

import numpy as np

from nodeele.errors import InputError
from nodeele.file_io import PathLike, check_parent_directory, is_read_only
from nodeele.file_io.outputs import write_directory
from nodeele.file_io.ownership import FORCE_HINT, compute_text_digest
from nodeele.file_io.staging import remove_abandoned_staging

MANIFEST_FILENAME, _ARRAYS_FILENAME, _CARD_FILENAME = "manifest.json", "arrays.npz", "README.md"
# File managers create these in any directory that they display.
_OS_FILENAMES = {".DS_Store", "Thumbs.db", "desktop.ini"}
_MAX_QUOTED_LENGTH = 40


class DirectoryContents(NamedTuple):
    """The parsed `manifest`, the named `arrays`, and the bytes of any other `files` by name."""

    manifest: dict[str, Any]
    arrays: dict[str, Any]
    files: dict[str, bytes]


@dataclass(frozen=True)
class DirectoryFormat:
    """Reads and atomically writes one kind of directory.

    Attributes:
        kind: The name of the stored object, such as "model".
        version: The format version that is written. All earlier ones are read.
        command: The command that writes such a directory.
        describe_directory: Returns the card and the language pairs that a saved manifest implies.
        extra_filenames: The files besides the manifest, the arrays and the card.
    """

    kind: str
    version: int
    command: str
    describe_directory: Callable[[Path], tuple[str, Sequence[str]]]
    extra_filenames: tuple[str, ...] = ()

    @property
    def filenames(self) -> tuple[str, ...]:
        return MANIFEST_FILENAME, _ARRAYS_FILENAME, *self.extra_filenames, _CARD_FILENAME

    @property
    def _kind_with_article(self) -> str:
        return f"{'an' if self.kind[0] in 'aeiou' else 'a'} {self.kind}"

    def check_destination(
        self, path: PathLike, force: bool = False, language_pairs: Sequence[str] | None = None
    ) -> None:
        """Validate that saving to `path` would not overwrite user-modified or unrelated files.

        Args:
            path: The destination: a new path, an empty directory, or a directory of this format.
            force: Whether to accept such a directory even if it is edited, read-only or for other
                language pairs. A file that is not part of the format is never deleted.
            language_pairs: The new language pairs, if known: a superset of the saved ones.

        Raises:
            InputError: `path` cannot be overwritten safely.
        """
        directory, kind = Path(path).resolve(), self._kind_with_article
        check_parent_directory(path)
        remove_abandoned_staging(directory.parent)
        if directory == Path.cwd():
            raise InputError(
                f"The output path {path} is the current working directory, which cannot be "
                f"overwritten with {kind}. Pass a different directory."
            )
        if not directory.exists():
            return
        if not directory.is_dir():
            raise InputError(f"The output path {path} is a file. Pass a directory for {kind}.")
        entries = [e for e in directory.iterdir() if e.name not in _OS_FILENAMES or e.is_dir()]
        if not entries:
            return
        try:
            self._read_manifest(directory)
        except InputError:
            raise InputError(
                f"The output directory {path} is non-empty and is not {kind} in a supported "
                "format, so it is not overwritten. Pass a new or empty directory."
            ) from None
        for entry in entries:
            if entry.name not in self.filenames or not entry.is_file():
                raise InputError(
                    f"{path} contains {entry.name}, which is not part of the {self.kind} format. "
                    "Overwriting would delete it. Move it, or pass a different output directory."
                )
        if not force and (reason := self._find_overwrite_conflict(directory, language_pairs)):
            raise InputError(t"Cannot overwrite the {self.kind} in {path}: {reason}. {FORCE_HINT}")

    def _find_overwrite_conflict(
        self, directory: Path, language_pairs: Sequence[str] | None
    ) -> str | None:
        """Return the conflict for which overwriting `directory` requires `force`, or None."""
        for path in (directory, *(directory / name for name in self.filenames)):
            if path.exists() and is_read_only(path):
                return f"{path.name} is read-only"
        try:
            expected_card, saved_pairs = self.describe_directory(directory)
        except InputError:
            return "its files have been edited or are corrupt"
        if language_pairs is not None and set(filter(None, saved_pairs)) - set(language_pairs):
            old, new = (", ".join(filter(None, pairs)) for pairs in (saved_pairs, language_pairs))
            return f"its language pairs are {old}, but the new ones are {new or 'unspecified'}"
        manifest = self._read_manifest(directory)
        # Releases up to 0.5.0 saved neither the manifest's digest nor the card's.
        digests, manifest_digest = manifest.pop("sha256"), _compute_manifest_digest(manifest)
        if digests.get(MANIFEST_FILENAME, manifest_digest) != manifest_digest:
            return f"{MANIFEST_FILENAME} has been edited"
        card_digests = digests.get(_CARD_FILENAME), compute_text_digest(expected_card.encode())
        card_path = directory / _CARD_FILENAME
        if card_path.exists() and compute_text_digest(card_path.read_bytes()) not in card_digests:
            suffix = "" if card_digests[0] else ", or was generated by an older release"
            return f"its card, {_CARD_FILENAME}, has been edited{suffix}"
        return None

    def save_contents(
        self,
        contents: DirectoryContents,
        card: str,
        language_pairs: Sequence[str],
        path: PathLike,
        force: bool,
    ) -> None:
        """Write `contents` and `card` to `path` atomically, if `check_destination` permits it."""
        check_parent_directory(path)
        buffer = io.BytesIO()
        np.savez_compressed(buffer, allow_pickle=False, **contents.arrays)
        files = {_ARRAYS_FILENAME: buffer.getvalue(), **contents.files}
        header = {"format": f"nodeele-{self.kind}", "format_version": self.version}
        manifest = header | contents.manifest
        # Loading checks neither the card's digest nor the manifest's, since users may edit both.
        manifest["sha256"] = {
            **{name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
            _CARD_FILENAME: compute_text_digest(card.encode()),
            MANIFEST_FILENAME: _compute_manifest_digest(manifest),
        }
        manifest_text = json.dumps(manifest, indent=2, ensure_ascii=False) + "\n"
        files |= {MANIFEST_FILENAME: manifest_text.encode(), _CARD_FILENAME: card.encode()}
        write_directory(path, files, partial(self.check_destination, path, force, language_pairs))

    @contextmanager
    def open_contents(self, path: PathLike) -> Iterator[DirectoryContents]:
        """Yield the checksum-verified contents of `path`, wrapping exceptions in `InputError`."""
        directory = Path(path)
        if not directory.exists():
            # Without an atomic exchange, a killed process may have left it in a backup directory.
            remove_abandoned_staging(directory.resolve().parent)
        manifest = self._read_manifest(directory)
        try:
            digests = parse_value(manifest.get("sha256"), dict[str, str], "sha256")
            filenames = _ARRAYS_FILENAME, *self.extra_filenames
            files = {name: (directory / name).read_bytes() for name in filenames}
            for name, content in files.items():
                if hashlib.sha256(content).hexdigest() != digests.get(name):
                    raise ValueError(f"the SHA-256 of {name} does not match manifest.json")
            arrays = dict(np.load(io.BytesIO(files.pop(_ARRAYS_FILENAME)), allow_pickle=False))
            yield DirectoryContents(manifest, arrays, files)
        # onnxruntime's exceptions have no narrower base class.
        except Exception as error:
            raise InputError(
                f"The {self.kind} in {path} is corrupt ({error}). Restore it or retrain it."
            ) from error

    def _read_manifest(self, directory: Path) -> dict[str, Any]:
        try:
            manifest = json.loads((directory / MANIFEST_FILENAME).read_bytes())
        except OSError, ValueError, RecursionError:
            manifest = None
        if not isinstance(manifest, dict) or manifest.get("format") != f"nodeele-{self.kind}":
            raise InputError(
                f"{directory} is not {self._kind_with_article}: it has no readable "
                f"{MANIFEST_FILENAME} with the format nodeele-{self.kind}. Pass the output "
                f"directory of `nodeele {self.command}`."
            )
        if (version := manifest.get("format_version")) not in range(1, self.version + 1):
            raise InputError(
                f"{directory} has {self.kind} format version {version}, but the supported versions "
                f"are 1 to {self.version}. Upgrade nodeele."
            )
        return manifest


def select_by_prefix(arrays: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Return the items of `arrays` whose keys start with `prefix`, with `prefix` removed."""
    return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}


def _compute_manifest_digest(manifest: dict[str, Any]) -> str:
    return compute_text_digest(json.dumps(manifest, sort_keys=True).encode())


def parse_value(value: Any, expected_type: Any, key: str) -> Any:
    """Return the JSON `value` as an `expected_type`, or raise `ValueError` naming its `key`."""
    origin, arguments = get_origin(expected_type), get_args(expected_type)
    if is_dataclass(expected_type) and isinstance(value, dict):
        return _parse_dataclass(value, expected_type, key)
    if origin is dict and isinstance(value, dict):
        return {k: parse_value(item, arguments[1], f"{key}.{k}") for k, item in value.items()}
    if origin in (list, tuple) and isinstance(value, list):
        is_fixed = origin is tuple and ... not in arguments
        types = arguments if is_fixed else arguments[:1] * len(value)
        if len(types) == len(value):
            return origin(parse_value(v, types[i], f"{key}[{i}]") for i, v in enumerate(value))
    elif origin is Union:
        # An error inside a list or an object is more precise than one for the union.
        for member_type in arguments:
            try:
                return parse_value(value, member_type, key)
            except ValueError:
                if isinstance(value, list | dict) and arguments[1:] == (type(None),):
                    raise
    elif expected_type is float:
        if type(value) in (int, float) and math.isfinite(value):
            return float(value)
    elif type(value) is expected_type:
        return value
    type_name = expected_type if origin else expected_type.__name__
    quoted_value = json.dumps(value)[:_MAX_QUOTED_LENGTH]
    raise ValueError(f"{key} in manifest.json is {quoted_value}, but must be of type {type_name}")


def _parse_dataclass(values: dict[str, Any], dataclass_type: Any, key: str) -> Any:
    types = get_type_hints(dataclass_type)
    if unknown_names := sorted(values.keys() - types.keys()):
        raise ValueError(f"{key}.{unknown_names[0]} in manifest.json is an unsupported key")
    for field in fields(dataclass_type):
        if field.name not in values and field.default is field.default_factory is MISSING:
            raise ValueError(f"{key}.{field.name} is missing from manifest.json")
    arguments = {name: parse_value(v, types[name], f"{key}.{name}") for name, v in values.items()}
    return dataclass_type(**arguments)


def require_order(names: Sequence[str], canonical_order: Sequence[str], key: str) -> None:
    """Raise `ValueError` unless `names`, which label array columns, follow `canonical_order`."""
    if list(names) != [name for name in dict.fromkeys(canonical_order) if name in names]:
        raise ValueError(
            f"the names in {key} of manifest.json are duplicated or out of order, so they do not "
            f"match the array columns: {', '.join(names)}"
        )


def require_valid_values(validity_by_key: Mapping[str, bool]) -> None:
    """Raise `ValueError` for the first manifest key that is false in `validity_by_key`."""
    for key, is_valid in validity_by_key.items():
        if not is_valid:
            raise ValueError(
                f"{key} in manifest.json is out of range or inconsistent with another key"
            )
