"""Checksum-verified download of each public data set, and its conversion to one scored table."""

import json
import logging
import os
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cache
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd
import pooch
import requests
from requests.adapters import HTTPAdapter, Retry

from nodeele.corpus.columns import ReaderSettings
from nodeele.corpus.datasets import Dataset
from nodeele.corpus.formats import read_sources
from nodeele.corpus.formats.mqm import RATING_COLUMNS, compute_penalty
from nodeele.corpus.formats.text_files import read_text
from nodeele.errors import InputError
from nodeele.file_io import get_cache_directory
from nodeele.progress import Progress, track_progress
from nodeele.text.normalisation import normalise_text

type _TableWithNotes = tuple[pd.DataFrame, list[str]]

_WMT23_DIRECTORY = "data/mt-metrics-eval-v2/wmt23"
_BIO_MQM_DIRECTORY = "data/v2/target/main_phase/round_two"
_MLQE_ARCHIVE_SUFFIXES = {"train": "", "dev": "", "test20": "_test"}
_DEFAULT_BASE_URL = "https://raw.githubusercontent.com"
_TIMEOUT_SECONDS = 30
_MAX_RETRY_AFTER_SECONDS = 60


class RemoteFileNotFoundError(InputError):
    """The server responded with status 404. A mirror may have only some of the files."""


@cache
def _load_checksums() -> dict[str, str]:
    """Return the SHA-256 of every file to download, by DATASET/PATH."""
    lines = Path(__file__).with_name("sha256.txt").read_text(encoding="utf-8").splitlines()
    return {name: digest for digest, name in (line.split(maxsplit=1) for line in lines)}


class _CappedRetry(Retry):
    def parse_retry_after(self, retry_after: str) -> float:
        return min(super().parse_retry_after(retry_after), _MAX_RETRY_AFTER_SECONDS)


# Only a busy server is retried, so that a user who is offline gets the error immediately.
_RETRY = _CappedRetry(
    total=5,
    connect=0,
    read=0,
    other=0,
    status_forcelist=(429, 502, 503, 504),
    backoff_factor=1,
    raise_on_status=False,
)


def _download_url(url: str, output_path: str, _pooch: object) -> None:
    """Download `url` for `pooch.retrieve`, whose default downloader cannot retry on a status."""
    with requests.Session() as session:
        session.mount(url.partition("://")[0] + "://", HTTPAdapter(max_retries=_RETRY))
        response = session.get(url, timeout=_TIMEOUT_SECONDS, stream=True)
        response.raise_for_status()
        with Path(output_path).open("wb") as file:
            file.writelines(response.iter_content(1 << 16))


class Downloader:
    """Fetches files of one data set into `directory`. Paths are relative to its repository."""

    def __init__(self, dataset: Dataset, progress: Progress) -> None:
        self._prefix, self._progress = f"{dataset.name}/", progress
        base_url = os.environ.get("NODEELE_DATASETS_URL", _DEFAULT_BASE_URL).rstrip("/")
        self._base_url = f"{base_url}/{dataset.location}"
        self.directory = get_cache_directory() / "datasets" / dataset.location
        pooch.get_logger().setLevel(logging.WARNING)

    def list_files(self, pattern: str) -> list[str]:
        """Return the paths in sha256.txt that match `pattern`. The server lists no directories."""
        keys = (key for key in _load_checksums() if fnmatchcase(key, self._prefix + pattern))
        return [key.removeprefix(self._prefix) for key in keys]

    def fetch_files(self, names: Sequence[str]) -> list[Path]:
        paths = map(self.fetch_file, names)
        return list(track_progress(paths, "Downloading", len(names), self._progress))

    def fetch_file(self, name: str) -> Path:
        """Return the cached copy of the file `name`, and download it if it is absent or corrupt."""
        path, url = self.directory / name, f"{self._base_url}/{quote(name)}"
        checksum = _load_checksums()[self._prefix + name]
        try:
            pooch.retrieve(url, checksum, path.name, path.parent, downloader=_download_url)
        except requests.HTTPError as error:
            status = error.response.status_code
            error_type = RemoteFileNotFoundError if status == HTTPStatus.NOT_FOUND else InputError
            raise error_type(f"Cannot download {url}: HTTP status {status}.") from error
        except requests.RequestException as error:
            raise InputError(
                f"Cannot download {url}: the connection failed or was interrupted. If you are "
                "offline, retry later; completed files stay in the cache. Set "
                "NODEELE_DATASETS_URL to use a mirror."
            ) from error
        except ValueError as error:
            raise InputError(
                f"The SHA-256 checksum of {url} does not match the published file's. A proxy or "
                "a login page may have replaced the response."
            ) from error
        return path


def fetch_table(dataset: Dataset, pairs: tuple[str, ...], progress: Progress) -> _TableWithNotes:
    """Download a data set, unless it is cached, and convert it.

    Args:
        dataset: An entry of `DATASETS`.
        pairs: The language pairs. Those that the server lacks are skipped with a note.
        progress: The callback for download progress.

    Returns:
        The scored table, and notes on the omitted rows.

    Raises:
        InputError: A download fails, or the server has none of `pairs`.
    """
    downloader, tables, notes, errors = Downloader(dataset, progress), [], [], {}
    for pair in pairs:
        try:
            table, pair_notes = _FETCHERS[dataset.name](pair, downloader)
        except RemoteFileNotFoundError as error:
            errors[pair] = error
        else:
            tables.append(table)
            notes += pair_notes
    if not tables:
        raise errors[pairs[0]]
    if errors:
        notes.append(f"Left out, as the server lacks their files: {', '.join(errors)}.")
    return pd.concat(tables, ignore_index=True), notes


@contextmanager
def _wrap_parse_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, EOFError, KeyError, TypeError, ValueError) as error:
        message = f"{path} does not match the expected schema ({error!r}). Delete it and retry."
        raise InputError(message) from error


def _fetch_ted_mqm(pair: str, downloader: Downloader) -> _TableWithNotes:
    code = pair.replace("-", "")
    paths = downloader.fetch_files([f"ted/{code}/mqm_ted_{code}.tsv"])
    (table,) = read_sources(paths, ReaderSettings(language_pair=pair))
    return table.cells.assign(lp=pair, genre="ted").astype({"human_score": float}), []


def _fetch_wmt23_mqm(pair: str, downloader: Downloader) -> _TableWithNotes:
    names = downloader.list_files(f"*/{pair}*")
    metric_files, missing_metrics = downloader.list_files(f"*/metric-scores/{pair}/*"), []
    downloader.fetch_files([name for name in names if name not in metric_files])
    for name in metric_files:
        try:
            downloader.fetch_file(name)
        except RemoteFileNotFoundError:
            missing_metrics.append(Path(name).name.rpartition("-")[0])
    directory = downloader.directory / _WMT23_DIRECTORY
    (table,) = read_sources(directory, ReaderSettings(language_pair=pair))
    cells = table.cells.rename(columns={"metric_BERTscore": "metric_BERTScore"})
    scores = cells.filter(regex="^(human_score|metric_)").replace("", "nan").astype(float)
    is_rated = scores["human_score"].notna()
    notes = [f"{pair}: translations that nobody rated are left out: {(~is_rated).sum():,}."]
    if missing_metrics:
        notes.append(f"{pair}: the server has no scores of {', '.join(missing_metrics)}.")
    return cells.assign(**scores)[is_rated], notes


def _fetch_bio_mqm(pair: str, downloader: Downloader) -> _TableWithNotes:
    # sha256.txt omits the system `mtcarousel`, because the references are often its text.
    names = downloader.list_files(f"{_BIO_MQM_DIRECTORY}/{pair.replace('-', '2')}/*")
    names.sort(key=lambda name: (Path(name).stem != "reference", Path(name).stem))
    rows = pd.concat(map(_read_bio_mqm_file, downloader.fetch_files(names)), ignore_index=True)
    rating_count = int((rows["system"] != "reference").sum())
    # Some published rows contain another sentence's text, which these conditions detect.
    first_numbers = rows.groupby(["system", "doc_id", "source"])["number"].transform("min")
    modal_sources = rows.groupby("seg_id")["source"].transform(lambda texts: texts.mode()[0])
    is_first = rows["number"] == first_numbers
    rows = rows[is_first & rows["has_error_terms"] & (rows["source"] == modal_sources)]
    first_translations = rows.groupby(["system", "seg_id"])["translation"].transform("first")
    rows = rows[rows["translation"] == first_translations]
    is_reference = rows["system"] == "reference"
    references = rows[is_reference & (rows["translation"] != "")].groupby("seg_id")["translation"]
    rows = rows.assign(lp=pair, genre="medical", reference=rows["seg_id"].map(references.first()))
    rows = rows[~is_reference].dropna(subset="reference")
    note = f"{pair}: ratings left out, as they or their reference carry another sentence's text"
    return rows[RATING_COLUMNS], [f"{note}: {rating_count - len(rows):,}."]


def _read_bio_mqm_file(path: Path) -> pd.DataFrame:
    with _wrap_parse_errors(path):
        return pd.DataFrame(
            {
                "doc_id": row["DOC_ID"],
                "seg_id": f"{row['DOC_ID']}:{row['SEG_ID']}",
                "number": int(row["SEG_ID"]),
                "system": path.stem,
                "source": normalise_text(row["source"]),
                "translation": normalise_text(row["target"]),
                "human_score": 0 - round(sum(map(_compute_bio_penalty, row["target_errors"])), 9),
                "annotator": row["Annotator_ID"],
                "has_error_terms": all(e["term"] in row["target"] for e in row["target_errors"]),
            }
            for row in json.loads(read_text(path))
        )


def _compute_bio_penalty(error: dict[str, Any]) -> float:
    category = f"{error['error_category']}/{error['error_subcategory']}"
    return compute_penalty(category, error["severity"])


def _fetch_mlqe(pair: str, downloader: Downloader) -> _TableWithNotes:
    names = [f"data/{pair}{suffix}.tar.gz" for suffix in _MLQE_ARCHIVE_SUFFIXES.values()]
    archives = zip(downloader.fetch_files(names), _MLQE_ARCHIVE_SUFFIXES, strict=True)
    return pd.concat(_read_mlqe_split(path, pair, split) for path, split in archives), []


def _read_mlqe_split(path: Path, pair: str, split: str) -> pd.DataFrame:
    stem = f"{split}.{pair.replace('-', '')}"
    with _wrap_parse_errors(path), tarfile.open(path) as archive:

        def read_member_lines(name: str) -> list[str]:
            if (file := archive.extractfile(f"{pair}/{name}")) is None:
                raise KeyError(name)
            return file.read().decode().removesuffix("\n").split("\n")

        # The TSV is unquoted, and contains unbalanced quotes.
        header, *rows = (line.split("\t") for line in read_member_lines(f"{stem}.df.short.tsv"))
        table = pd.DataFrame(rows, columns=header)
        return pd.DataFrame({"lp": pair, "split": split}, table.index).assign(
            doc_id=read_member_lines(f"{split}.doc_ids")[1:],
            seg_id=split + ":" + table["index"],
            source=table["original"],
            translation=table["translation"],
            human_score=table["z_mean"].astype(float),
            raw_score=table["mean"].astype(float),
            tokens=read_member_lines(f"word-probas/mt.{stem}"),
            logprobs=read_member_lines(f"word-probas/word_probas.{stem}"),
        )


_FETCHERS = {
    "ted-mqm": _fetch_ted_mqm,
    "bio-mqm": _fetch_bio_mqm,
    "wmt23-mqm": _fetch_wmt23_mqm,
    "mlqe": _fetch_mlqe,
}
