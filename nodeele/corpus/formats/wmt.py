"""A test set of WMT's metrics task: a directory in the layout of mt-metrics-eval."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from nodeele.corpus.columns import CONTEXT_COLUMNS, ReaderSettings
from nodeele.corpus.formats import TableFormat
from nodeele.corpus.formats.json_lines import parse_json_record
from nodeele.corpus.formats.text_files import read_file_lines
from nodeele.corpus.tables import Table
from nodeele.errors import InputError, Parameter
from nodeele.file_io import PathLike
from nodeele.text.language import parse_language_pair, strip_language_variant

# The kinds of human scores in order of preference. Expert ratings come first.
_EXPERT_SCORE_NAMES = ("mqm", "esa", "esa-merged", "esa-human1", "psqm")
_SCORE_NAMES = (*_EXPERT_SCORE_NAMES, "da-sqm", "wmt-appraise", "wmt-raw", "wmt")
# The placeholder that mt-metrics-eval writes in a text file for a missing translation.
_MISSING_TEXT = "[No translation supplied]"
_TEXT_COLUMNS = ["source", "reference", "translation"]


def select_reference(
    names: Sequence[str], mean_scores: Mapping[str, float], requested: str | None, origin: str
) -> tuple[str, str]:
    """Return `requested`, or else the best-rated of the human translations `names`, with a note."""
    if requested is not None and requested not in names:
        choices = ", ".join(names)
        raise InputError(f"{origin} has no reference {requested!r}. Its references are: {choices}.")
    rated_names = [name for name in names if name in mean_scores]
    # WMT23 added a synthetic reference, which is selected from the systems' outputs.
    default = min(names, key=lambda name: ("synthetic" in name, name))
    name = requested or max(rated_names, key=mean_scores.__getitem__, default=default)
    note = f"the reference is {name}"
    if others := ", ".join(other for other in names if other != name):
        note += f", and {others} left out ({Parameter('columns', 'reference=NAME')} chooses)"
    return name, note


def _read_tables(path: PathLike, options: ReaderSettings) -> list[Table]:
    """Return a table for `options.language_pair`, or for each language pair with human scores."""
    directory = Path(path)
    pairs = [name for name in _find_text_files(directory / "sources", "") if "-" in name]
    if not pairs:
        test_sets = ", ".join(str(child.parent) for child in sorted(directory.glob("*/sources")))
        raise InputError(
            f"{directory} is a directory, but not a WMT test set with sources/LP.txt or .jsonl. "
            + (f"Pass one of {test_sets}." if test_sets else "Pass a table or a test set.")
        )
    if not options.language_pair:
        selected = [pair for pair in pairs if _find_human_score_files(directory, pair)] or pairs
    else:
        requested = parse_language_pair(options.language_pair)
        if not (selected := _match_language_pairs(requested, pairs)):
            raise InputError(f"{path} has no {requested}. Its language pairs: {', '.join(pairs)}.")
    return [_TestSetReader(directory, pair, options).read_table() for pair in selected]


def _match_language_pairs(requested: str, pairs: list[str]) -> list[str]:
    """Return the item of `pairs` equal to `requested`, else its variants, else its base pair."""
    subtags, base_pair = set(requested.lower().split("-")), strip_language_variant(requested)
    tags = {pair: pair.replace("_", "-").lower() for pair in pairs}
    same_base = [pair for pair in pairs if strip_language_variant(tags[pair]) == base_pair]
    variants = [pair for pair in same_base if subtags <= set(tags[pair].split("-"))]
    exact = [pair for pair in variants if tags[pair] == requested.lower()]
    return exact or variants or [pair for pair in pairs if tags[pair] == base_pair]


def _find_files(directory: Path, prefix: str, suffix: str) -> dict[str, Path]:
    """Return the non-hidden files in `directory` named `prefix` + NAME + `suffix`, by NAME."""
    paths = sorted(directory.glob(f"{prefix}*{suffix}"))
    return {p.name[len(prefix) : -len(suffix)]: p for p in paths if not p.name.startswith(".")}


def _find_text_files(directory: Path, prefix: str) -> dict[str, Path]:
    paths = _find_files(directory, prefix, ".jsonl") | _find_files(directory, prefix, ".txt")
    return dict(sorted(paths.items()))


def _find_human_score_files(directory: Path, pair: str) -> dict[str, Path]:
    return _find_files(directory / "human-scores", f"{pair}.", ".seg.score")


def _read_segments(path: Path, key: str, encoding: str | None) -> list[str]:
    """Return a text file's lines, or the values of `key` in JSON Lines, where null is missing."""
    lines = read_file_lines(path, encoding)
    if path.suffix != ".jsonl":
        return [t.strip() if t.strip() == _MISSING_TEXT else t.removesuffix("\r") for t in lines]
    texts = []
    for number, line in enumerate(lines, start=1):
        if line.strip():
            location = f"{path}, line {number}"
            text = parse_json_record(line, location).get(key, False)
            if not isinstance(text, str | None):
                raise InputError(f"{location}: {key!r} is absent, or is neither a string nor null.")
            texts.append(_MISSING_TEXT if text is None else text)
    return texts


class _TestSetReader:
    """Reads the files of one language pair, and checks their lengths against the sources."""

    def __init__(self, directory: Path, pair: str, options: ReaderSettings) -> None:
        self._directory, self._pair, self._options = directory, pair, options
        self._origin = f"{directory} ({pair})"
        self._source_path = _find_text_files(directory / "sources", "")[pair]
        self._sources = _read_segments(self._source_path, "source", options.encoding)

    def read_table(self) -> Table:
        directory, pair, origin = self._directory, self._pair, self._origin
        references = _find_text_files(directory / "references", f"{pair}.")
        outputs = _find_text_files(directory / "system-outputs" / pair, "")
        systems = [name for name in outputs if name not in references]
        if not references or not systems:
            raise InputError(
                f"{origin} requires references/{pair}.NAME.txt and system-outputs/{pair}/*.txt."
            )
        ratings, score_note = self._read_human_scores()
        if unknown := sorted(ratings.keys() - outputs.keys() - references.keys()):
            raise InputError(f"{origin} has scores for {unknown[0]}, but no output of that name.")
        means = {n: pd.to_numeric(pd.Series(s), "coerce").mean() for n, s in ratings.items()}
        means = {name: mean for name, mean in means.items() if pd.notna(mean)}
        requested = self._options.columns.get("reference")
        reference, reference_note = select_reference(list(references), means, requested, origin)
        scores = {"human_score": ratings, **self._read_metric_scores(reference)}
        notes = [reference_note, score_note]

        line_numbers = [str(number) for number in range(1, len(self._sources) + 1)]
        segments = {"lp": pair, "seg_id": line_numbers, "source": self._sources}
        segments |= self._read_documents()
        segments["reference"] = self._read_lines(references[reference], "target")
        blocks = []
        for system in systems:
            texts = self._read_lines(outputs[system], "hypothesis")
            columns = {**segments, "system": system, "translation": texts}
            columns |= {name: by_system.get(system, "") for name, by_system in scores.items()}
            index = [f"{system}, line {number}" for number in line_numbers]
            blocks.append(pd.DataFrame(columns, index, dtype=object))
        cells = pd.concat(blocks)[[*CONTEXT_COLUMNS, "system", *_TEXT_COLUMNS, *scores]]
        is_missing = cells[_TEXT_COLUMNS] == _MISSING_TEXT
        cells[_TEXT_COLUMNS] = cells[_TEXT_COLUMNS].mask(is_missing, "")
        if missing_count := is_missing["translation"].sum():
            cells.loc[is_missing["translation"], list(scores)] = ""
            notes.append(f"missing translations, read as empty and not judged: {missing_count:,}")
        is_blank = (cells["source"].str.strip() == "") | (cells["reference"].str.strip() == "")
        if is_blank.any() and not self._options.allows_empty_texts:
            notes.append(f"rows with an empty source or reference are left out: {is_blank.sum():,}")
            cells = cells[~is_blank]
        return Table(cells, origin, "system", ("; ".join(notes),), is_converted=True)

    def _read_lines(self, path: Path, key: str = "") -> list[str]:
        lines = _read_segments(path, key, self._options.encoding)
        self._require_line_count(len(lines), str(path))
        return lines

    def _require_line_count(self, line_count: int, location: str) -> None:
        if line_count != len(self._sources):
            raise InputError(
                f"{location} has {line_count} lines, and sources/{self._source_path.name} has "
                f"{len(self._sources)}. Both require one line for each segment."
            )

    def _read_documents(self) -> dict[str, list[str] | str]:
        if not (path := self._directory / "documents" / f"{self._pair}.docs").exists():
            return {"genre": "", "doc_id": ""}
        rows = [line.split(maxsplit=1) or [""] for line in self._read_lines(path)]
        genres = [row[0] if len(row) > 1 else "" for row in rows]
        return {"genre": genres, "doc_id": [row[-1] for row in rows]}

    def _read_scores(self, path: Path) -> dict[str, list[str]]:
        scores_by_system = defaultdict(list)
        for number, line in enumerate(read_file_lines(path, self._options.encoding), start=1):
            if len(fields := line.rsplit(maxsplit=1)) == 1:
                raise InputError(f"{path}, line {number}: expected SYSTEM SCORE, not {line!r}.")
            if fields:
                scores_by_system[fields[0]].append(fields[1].replace("None", ""))
        for system, scores in scores_by_system.items():
            self._require_line_count(len(scores), f"{path}: {system}")
        return dict(scores_by_system)

    def _read_human_scores(self) -> tuple[dict[str, list[str]], str]:
        """Return the requested or preferred kind of scores by system, and a note that names it."""
        paths = _find_human_score_files(self._directory, self._pair)
        name, names = self._options.columns.get("human_score"), ", ".join(paths)
        if name is not None and name not in paths:
            raise InputError(f"{self._origin} has no scores {name!r}. Its scores are: {names}.")
        if not paths:
            return {}, "no segment has human scores"
        name = name or next(kind for kind in (*_SCORE_NAMES, *paths) if kind in paths)
        note = f"human_score is {name}"
        if others := ", ".join(other for other in paths if other != name):
            note += f", not {others} ({Parameter('columns', 'human_score=NAME')} chooses)"
        return self._read_scores(paths[name]), note

    def _read_metric_scores(self, reference: str) -> dict[str, dict[str, list[str]]]:
        if not self._options.reads_judgments:
            return {}
        directory = self._directory / "metric-scores" / self._pair
        paths = _find_files(directory, "", f"-{reference}.seg.score")
        for name, path in _find_files(directory, "", "-src.seg.score").items():
            paths[f"{name}-src" if name in paths else name] = path
        return {f"metric_{name}": self._read_scores(path) for name, path in paths.items()}


WMT = TableFormat(supports_path=Path.is_dir, read_tables=_read_tables)
