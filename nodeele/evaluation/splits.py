"""Cross-validation folds that share no source, document, genre or system with their test pairs."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from nodeele.corpus.corpus import Corpus
from nodeele.errors import InputError, Parameter
from nodeele.models.examples import Examples, assign_groups_to_folds
from nodeele.options import CrossValidationOptions

_DEFAULT_FOLD_COUNT = 10
# A split by system repeats the folds for each system, so its default is lower.
_DEFAULT_FOLD_COUNT_PER_SYSTEM = 3
_REUSED_DOCUMENT_IDS_NOTE = (
    "The same doc_id in another genre or language pair was taken for another document. "
    "If it is the same one, accuracy on a new document may be lower."
)


@dataclass(frozen=True)
class Fold:
    """The training and test sets of one fold, as Boolean masks over the judged pairs."""

    training_mask: np.ndarray
    test_mask: np.ndarray


@dataclass(frozen=True)
class Split:
    """Cross-validation `folds` with disjoint test sets, and their `description` and `notes`."""

    description: str
    folds: list[Fold]
    notes: list[str]


def create_split(corpus: Corpus, examples: Examples, options: CrossValidationOptions) -> Split:
    """Assign the judged pairs to folds.

    Args:
        corpus: The judged pairs.
        examples: The same pairs, with their source and document indices.
        options: Its fields `split`, `folds`, `per_genre` and `seed` are used.

    Returns:
        Folds in which no training pair shares a source with a test pair.

    Raises:
        InputError: `corpus` has too few sources, genres or systems for `options.split`.
    """
    if options.split == "genre":
        return _build_genre_split(corpus, examples, options.folds)
    build_split, default_count = _build_document_split, _DEFAULT_FOLD_COUNT
    if options.split == "system":
        build_split, default_count = _build_system_split, _DEFAULT_FOLD_COUNT_PER_SYSTEM
    fold_count = options.folds or default_count
    if not options.per_genre:
        return build_split(corpus, examples, np.ones(len(corpus), bool), fold_count, options.seed)

    if corpus.genres == [""]:
        raise InputError(
            t"{Parameter('per_genre', True)} requires a genre column, and the corpus has none."
        )
    folds, notes, descriptions = [], [], []
    for genre in corpus.genres:
        mask = (corpus.pairs["genre"] == genre).to_numpy()
        prefix = f"Genre {genre}: " if genre else "Rows whose genre is empty: "
        try:
            split = build_split(corpus, examples, mask, fold_count, options.seed)
        except InputError as error:
            raise InputError(prefix, *error.args) from None
        folds += split.folds
        notes += [prefix + note for note in split.notes]
        descriptions.append(split.description)
    description = f"each genre trained apart, in {' or '.join(dict.fromkeys(descriptions))}"
    return Split(description, folds, notes)


def _build_document_split(
    corpus: Corpus, examples: Examples, mask: np.ndarray, fold_count: int, seed: int
) -> Split:
    """Split the pairs in `mask` by document, or by source if there are too few documents."""
    is_decisive = mask & examples.is_decisive
    source_count = len(np.unique(examples.source_ids[is_decisive]))
    if source_count < 2:
        raise InputError(
            "Cross-validation requires decisive pairs on at least 2 different sources, "
            f"not {source_count}."
        )
    document_count, notes = len(np.unique(examples.document_ids[is_decisive])), []
    if document_count < fold_count:
        pairs = corpus.pairs.assign(document=examples.document_ids)
        qualified_ids = pairs.groupby(["lp", "genre", "document"]).ngroup()
        if qualified_ids[is_decisive].nunique() >= fold_count:
            examples = replace(examples, document_ids=qualified_ids.to_numpy())
            document_count = fold_count
            notes.append(_REUSED_DOCUMENT_IDS_NOTE)
    is_by_document = document_count >= fold_count
    missing_id_count = int((corpus.pairs["doc_id"][mask] == "").sum())
    if missing_id_count == mask.sum():
        is_by_document = False
        notes.append("There is no doc_id, so sources were dealt to the folds.")
    elif not is_by_document:
        notes.append(
            f"With fewer documents ({document_count}) than folds, sources were dealt to the folds; "
            "accuracy on a new document may be lower."
        )
    elif missing_id_count:
        notes.append(
            f"Pairs with no doc_id, whose sources were dealt one by one: {missing_id_count:,}."
        )
    if not is_by_document and source_count < fold_count:
        fold_count = source_count
        notes.append(
            f"Only {source_count} sources have a decisive pair, so there are {fold_count} folds."
        )

    groups = examples.document_ids if is_by_document else examples.source_ids
    indices = np.full(len(examples), -1)
    indices[mask] = assign_groups_to_folds(groups[mask], is_decisive[mask], fold_count, seed)
    test_masks = [indices == index for index in range(fold_count)]
    folds = [Fold(mask & examples.find_disjoint_pairs(m, is_by_document), m) for m in test_masks]
    unit = "document" if is_by_document else "source"
    return Split(f"{fold_count} folds by {unit}", folds, notes)


def _build_genre_split(corpus: Corpus, examples: Examples, requested_count: int | None) -> Split:
    if len(corpus.genres) < 2:
        raise InputError(
            t"{Parameter('split', 'genre')} requires at least 2 genres, not {len(corpus.genres)}."
        )
    folds, notes = [], []
    if requested_count is not None:
        notes.append(f"Each genre is a fold, whatever {Parameter('folds')} says.")
    for genre in corpus.genres:
        test_mask = (corpus.pairs["genre"] == genre).to_numpy()
        by_document, by_source = (examples.find_disjoint_pairs(test_mask, b) for b in (True, False))
        # If most pairs share a doc_id with another genre, the ids are only unique within a genre.
        has_reused_ids = by_document.sum() < by_source.sum() / 2
        folds.append(Fold(by_source if has_reused_ids else by_document, test_mask))
        if has_reused_ids and _REUSED_DOCUMENT_IDS_NOTE not in notes:
            notes.append(_REUSED_DOCUMENT_IDS_NOTE)
    return Split(f"each of {len(folds)} genres left out in turn", folds, notes)


def _build_system_split(
    corpus: Corpus, examples: Examples, mask: np.ndarray, fold_count: int, seed: int
) -> Split:
    """Split the pairs in `mask` by system and by document, since systems share their sources."""
    names = corpus.pairs[["system_a", "system_b"]].to_numpy()
    systems = pd.factorize(names.ravel())[0].reshape(-1, 2)
    if (names[mask] == "").any() or len(np.unique(systems[mask])) < 3:
        raise InputError(
            t"{Parameter('split', 'system')} requires at least 3 systems and 0 empty system names, "
            t"not {len(set(names[mask].ravel()) - {''})} and {(names[mask] == '').sum()}."
        )
    # Each pair is tested once, with a random one of its two systems held out.
    random_sides = np.random.default_rng(seed).integers(2, size=len(systems))
    held_out_systems = systems[np.arange(len(systems)), random_sides ^ examples.is_swapped]
    document_split = _build_document_split(corpus, examples, mask, fold_count, seed)
    folds = [
        Fold(fold.training_mask & (systems != system).all(axis=1), test_mask)
        for system in np.unique(held_out_systems[mask])
        for fold in document_split.folds
        if (test_mask := fold.test_mask & (held_out_systems == system)).any()
    ]
    description = f"each system left out in turn, in {document_split.description}"
    return Split(description, folds, document_split.notes)
