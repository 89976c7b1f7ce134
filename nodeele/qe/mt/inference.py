"""Batched inference over a table's translations, with a journal from which a run can resume."""

import hashlib
import json
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from nodeele.cache import KeyValueStore
from nodeele.errors import InputError, Parameter
from nodeele.file_io import PathLike
from nodeele.metrics.lexical import compute_meteor
from nodeele.parallel import ExecutionMode, batch_by_length, run_tasks
from nodeele.progress import Progress, ProgressCounter
from nodeele.qe.mt.model import DropoutMasks, EncodedSources, ForcedDecoding, TranslationModel
from nodeele.text.language import get_target_language
from nodeele.text.tokenisation import TokenisedText, get_stemmer
from nodeele.version import __version__

# Greedy decoding processes one token per row and step, so its batches can have more rows.
_DECODING_BATCH_FACTOR = 4
# Worker processes take 1 to 2 seconds to start, which this many METEOR scores amortise.
_MIN_PARALLEL_METEOR_COUNT = 50_000
_DISK_ERRORS = "SQLITE_FULL", "SQLITE_IOERR"

# The key is the index of a job, and of one of its targets.
type Decodings = dict[tuple[int, int], ForcedDecoding]


class SourceJob(NamedTuple):
    """A tokenised source. The other fields have an item for each distinct translation of it."""

    source_ids: list[int]
    target_ids: list[list[int]]
    texts: list[str]
    row_indices: list[list[int]]


class JobGroup(NamedTuple):
    """The jobs of one language pair, and the decoder's input before each translation."""

    language_pair: str
    start_ids: list[int]
    jobs: list[SourceJob]


class DropoutPlan(NamedTuple):
    """The Monte Carlo dropout settings: the passes, and forced or greedy decoding in each."""

    pass_count: int = 0
    seed: int = 0
    should_score: bool = False
    should_translate: bool = False


class Measurement(NamedTuple):
    """The values from which one translation's glass-box scores are computed."""

    tokens: list[str]
    logprobs: np.ndarray
    entropies: np.ndarray
    # By layer and head: the cross-attention entropy, averaged over the tokens.
    attention_entropies: np.ndarray
    # By pass: TP with dropout on.
    dropout_tps: np.ndarray
    # D-Lex-Sim, and the translation's mean METEOR against the dropout hypotheses.
    similarities: np.ndarray


def build_job_groups(
    translations: pd.DataFrame,
    model: TranslationModel,
    prefix: str | None,
    skip_long: bool | None,
    skip_empty: bool = True,
) -> tuple[list[JobGroup], list[str]]:
    """Tokenise and validate `translations` before any inference.

    Args:
        translations: Rows with `lp`, `source`, `translation` and `location`.
        model: The model whose tokeniser and length limit apply.
        prefix: The task prefix, or None for the model's default.
        skip_long: Whether to omit texts above the length limit. None if that is not an option.
        skip_empty: Whether to omit translations whose only token is the end of the sentence,
            which would have minimal variance and entropy.

    Returns:
        The groups, sorted by text so that the row order has no effect, and warnings.

    Raises:
        InputError: The model does not support a language, or a text is too long.
    """
    groups, long_rows, unknown_count, empty_count = [], [], 0, 0
    for language_pair, rows in translations.reset_index(drop=True).groupby("lp"):
        prompt = model.prompts.build_prompt(language_pair, prefix)
        start_ids = model.get_start_ids(prompt)
        sources, texts = rows["source"].unique().tolist(), rows["translation"].unique().tolist()
        model.prompts.require_known_letters(sources, "source")
        model.prompts.require_known_letters(texts, "translation")
        source_ids = dict(zip(sources, model.tokenise_sources(sources, prompt), strict=True))
        target_ids = dict(zip(texts, model.tokenise_texts(texts, is_target=True), strict=True))
        row_indices: dict[str, dict[str, list[int]]] = {}
        for index, source, text in rows[["source", "translation"]].itertuples(name=None):
            length = max(len(source_ids[source]), len(start_ids) - 1 + len(target_ids[text]))
            if skip_empty and len(target_ids[text]) == 1:
                empty_count += 1
            elif length > model.max_length:
                long_rows.append((index, length))
            else:
                unknown_count += model.tokenizer.unk_token_id in target_ids[text]
                row_indices.setdefault(source, {}).setdefault(text, []).append(index)
        jobs = []
        for source, by_text in sorted(row_indices.items()):
            texts = sorted(by_text)
            targets, indices = [target_ids[t] for t in texts], [by_text[t] for t in texts]
            jobs.append(SourceJob(source_ids[source], targets, texts, indices))
        groups.append(JobGroup(language_pair, start_ids, jobs))

    warnings = []
    if long_rows:
        index, length = min(long_rows)
        message = (
            f"{model.name} accepts up to {model.max_length:,} tokens, but the text at "
            f"{translations['location'].iloc[index]} has {length:,}. Rows whose source or "
            f"translation exceeds the limit: {len(long_rows):,}."
        )
        if not skip_long:
            option = t", or pass {Parameter('skip_long', True)} to skip them"
            raise InputError(t"{message} Split them{'' if skip_long is None else option}.")
        warnings.append(f"{message} They get no scores.")
    if empty_count:
        warnings.append(f"Empty translations, which get no scores: {empty_count:,}.")
    if unknown_count:
        warnings.append(
            f"Translations with a character outside the vocabulary of {model.name}, which is "
            f"scored as one unknown token: {unknown_count:,} of {len(translations):,}."
        )
    return groups, warnings


class JobRunner:
    """Runs the jobs of one language pair in batches whose size bounds device memory use."""

    def __init__(self, model: TranslationModel, start_ids: list[int], plan: DropoutPlan) -> None:
        self._model, self._start_ids, self._plan = model, start_ids, plan
        self._masks = DropoutMasks(plan.seed, plan.pass_count, model.max_length, model.device)
        factor = _DECODING_BATCH_FACTOR if plan.pass_count else 1
        self._source_token_limit = model.batch_token_limit * factor

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Pickle the plan without the masks, which a worker regenerates from the seed."""
        return type(self), (self._model, self._start_ids, self._plan)

    def batch_jobs(self, jobs: list[SourceJob]) -> Iterator[list[int]]:
        """Yield batches of indices into `jobs`, longest first, to fail fast on OOM."""
        lengths = [len(job.source_ids) * max(1, self._plan.pass_count) for job in jobs]
        return batch_by_length(lengths, self._source_token_limit)

    def score_jobs(self, jobs: list[SourceJob], should_return_vectors: bool = False) -> Decodings:
        """Force-decode `jobs` without dropout, and return the results by job and target index."""
        sources = self._model.encode_sources([j.source_ids for j in jobs], [0] * len(jobs), None)
        return self._score_targets(sources, jobs, should_return_vectors)

    def measure_jobs(
        self, jobs: list[SourceJob], language: str, max_workers: int | None
    ) -> list[bytes]:
        """Return a journal entry for each of `jobs`: each target's `Measurement` as JSON."""
        decodings = self.score_jobs(jobs)
        dropout_tps, hypotheses = self._run_dropout_passes(jobs)
        similarities: Iterable[Any] = [[(np.nan, np.nan)] * len(job.texts) for job in jobs]
        if self._plan.should_translate:
            items = list(zip(hypotheses, (job.texts for job in jobs), strict=True))
            compute = partial(_compute_lexical_similarities, language=language)
            similarities = run_tasks(compute, items, ExecutionMode.PROCESS, max_workers)
        entries = []
        for job_index, job_similarities in enumerate(similarities):
            rows = []
            for target, similarity_pair in enumerate(job_similarities):
                *arrays, _vectors = decodings[job_index, target]
                rows.append([*arrays, dropout_tps[job_index][target], similarity_pair])
            entries.append(json.dumps(rows, default=np.ndarray.tolist).encode())
        return entries

    def _run_dropout_passes(
        self, jobs: list[SourceJob]
    ) -> tuple[list[np.ndarray], list[list[str]]]:
        """Return, for each of `jobs`, TP by target and pass, and the greedy hypothesis by pass."""
        pass_count = self._plan.pass_count
        tps = [np.zeros((len(job.texts), pass_count)) for job in jobs]
        hypotheses = [[""] * pass_count for _ in jobs]
        lengths = [len(job.source_ids) for job in jobs for _ in range(pass_count)]
        for batch in batch_by_length(lengths, self._source_token_limit):
            job_indices, passes = (part.tolist() for part in np.divmod(batch, pass_count))
            batch_jobs = [jobs[index] for index in job_indices]
            source_ids = [job.source_ids for job in batch_jobs]
            sources = self._model.encode_sources(source_ids, passes, self._masks)
            if self._plan.should_score:
                for (row, target), decoding in self._score_targets(sources, batch_jobs).items():
                    tps[job_indices[row]][target, passes[row]] = decoding.logprobs.mean(dtype=float)
            if self._plan.should_translate:
                for row, text in enumerate(self._model.translate_sources(sources, self._start_ids)):
                    hypotheses[job_indices[row]][passes[row]] = text
        return tps, hypotheses

    def _score_targets(
        self, sources: EncodedSources, jobs: list[SourceJob], should_return_vectors: bool = False
    ) -> Decodings:
        """Force-decode every target of `jobs[row]` against that row of `sources`."""
        keys = [(row, target) for row, job in enumerate(jobs) for target in range(len(job.texts))]
        targets = [ids for job in jobs for ids in job.target_ids]
        lengths = [max(len(ids), len(job.source_ids)) for job in jobs for ids in job.target_ids]
        decodings: Decodings = {}
        for batch in batch_by_length(lengths, self._model.batch_token_limit):
            batch_sources = sources.select_rows([keys[index][0] for index in batch])
            results = self._model.score_targets(
                batch_sources, self._start_ids, [targets[i] for i in batch], should_return_vectors
            )
            decodings.update(zip((keys[index] for index in batch), results, strict=True))
        return decodings


def _compute_lexical_similarities(
    texts: tuple[list[str], list[str]], language: str
) -> list[tuple[float, float]]:
    """Return `Measurement.similarities` for one source's `(hypotheses, translations)`."""
    hypotheses, translations = texts
    stemmer, pass_count = get_stemmer(language), len(hypotheses)
    # A confident model repeats its hypotheses, so each distinct one is scored once.
    counts = {TokenisedText(text, stemmer): count for text, count in Counter(hypotheses).items()}
    pairwise_sum = sum(
        pair_count * compute_meteor(first, [second])
        for first, first_count in counts.items()
        for second, second_count in counts.items()
        if (pair_count := first_count * (second_count - (first is second)))
    )
    sums = [
        sum(count * compute_meteor(text, [hypothesis]) for hypothesis, count in counts.items())
        for text in (TokenisedText(translation, stemmer) for translation in translations)
    ]
    return [(pairwise_sum / pass_count / (pass_count - 1), total / pass_count) for total in sums]


@contextmanager
def _open_journal(path: PathLike) -> Iterator[KeyValueStore]:
    """Yield the store at `path`, and convert its errors to `InputError`."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    try:
        yield KeyValueStore(Path(path))
    except sqlite3.Error as error:
        is_disk_error = getattr(error, "sqlite_errorname", "").startswith(_DISK_ERRORS)
        fix = "Free disk space and rerun" if is_disk_error else "Move or delete that file"
        raise InputError(f"Cannot use {path} as the run's journal: {error}. {fix}.") from error


def run_job_groups(
    groups: list[JobGroup],
    model: TranslationModel,
    plan: DropoutPlan,
    journal_path: PathLike | None,
    progress: Progress,
) -> tuple[dict[int, Measurement], int]:
    """Run the jobs of `groups` that have no entry in the journal at `journal_path`.

    Args:
        groups: The result of `build_job_groups`.
        model: The scoring model.
        plan: The Monte Carlo dropout settings.
        journal_path: The file that stores each finished batch, or None. It maps a hash of all
            that a result depends on to numbers, and contains no text.
        progress: Called with the number of finished sources.

    Returns:
        The measurements by row index, and the number of sources that came from the journal.

    Raises:
        InputError: The journal cannot be read or written.
    """
    measurements: dict[int, Measurement] = {}
    resumed_count = 0
    source_count = sum(len(group.jobs) for group in groups)
    counter = ProgressCounter("Scoring sources", source_count, progress)
    max_workers = None if source_count * plan.pass_count**2 >= _MIN_PARALLEL_METEOR_COUNT else 1
    dropout_rates = [site.rate for site in model.dropout.sites]
    with nullcontext() if journal_path is None else _open_journal(journal_path) as journal:
        for language_pair, start_ids, jobs in groups:
            settings = __version__, model.fingerprint, dropout_rates, language_pair, start_ids, plan
            keys = [
                hashlib.sha256(json.dumps([settings, source, targets, texts]).encode()).digest()
                for source, targets, texts, _ in jobs
            ]
            entries = journal.get_entries(keys) if journal else {}
            is_done = [key in entries for key in keys]
            resumed_count += sum(is_done)
            counter.add_steps(sum(is_done))
            runner, language = JobRunner(model, start_ids, plan), get_target_language(language_pair)
            batches = [[i for i in batch if not is_done[i]] for batch in runner.batch_jobs(jobs)]
            batches = list(filter(None, batches))
            measure = partial(runner.measure_jobs, language=language, max_workers=max_workers)
            job_batches = [[jobs[index] for index in batch] for batch in batches]
            results = run_tasks(measure, job_batches, ExecutionMode.EXCLUSIVE)
            for batch, values in zip(batches, results, strict=True):
                new_entries = dict(zip((keys[index] for index in batch), values, strict=True))
                if journal:
                    journal.put_entries(new_entries)
                entries |= new_entries
                counter.add_steps(len(batch))
            for job, key in zip(jobs, keys, strict=True):
                rows = json.loads(entries[key])
                for ids, indices, row in zip(job.target_ids, job.row_indices, rows, strict=True):
                    tokens = model.tokenizer.convert_ids_to_tokens(ids)
                    measurements |= dict.fromkeys(indices, Measurement(tokens, *map(np.array, row)))
    return measurements, resumed_count


def compute_decoder_vectors(
    translations: pd.DataFrame, model: TranslationModel, prefix: str | None, progress: Progress
) -> list[np.ndarray]:
    """Return per-token decoder states, embeddings, logprobs and entropies of `translations`."""
    groups, _ = build_job_groups(translations, model, prefix, skip_long=None, skip_empty=False)
    counter = ProgressCounter("Encoding", sum(len(group.jobs) for group in groups), progress)
    vectors: dict[int, np.ndarray] = {}
    for group in groups:
        runner = JobRunner(model, group.start_ids, DropoutPlan())
        for batch in runner.batch_jobs(group.jobs):
            jobs = [group.jobs[index] for index in batch]
            decodings = runner.score_jobs(jobs, should_return_vectors=True)
            for (row, target), result in decodings.items():
                matrix = np.column_stack([result.vectors, result.logprobs, result.entropies])
                vectors |= dict.fromkeys(jobs[row].row_indices[target], matrix.astype(np.float16))
            counter.add_steps(len(jobs))
    return [vectors[index] for index in range(len(translations))]
