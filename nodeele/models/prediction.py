"""The application of any `PairwiseJudge`: its input checks, fixed rules and output table."""

import inspect
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from nodeele.corpus import columns, external_scores
from nodeele.corpus.columns import SIDES
from nodeele.corpus.corpus import Corpus
from nodeele.corpus.external_scores import ScorePatterns
from nodeele.errors import InputError, Parameter
from nodeele.models import judge as judges
from nodeele.models.judge import JudgeContext, PairwiseJudge, Preferences, get_description
from nodeele.progress import Progress
from nodeele.text.language import describe_missing_language_pair, strip_language_variant

_EMPTY_OUTPUT_GROUP = "empty_outputs"
_PADDED_PUNCTUATION = re.compile(
    r" [.,;:!?%)\]}](?!\w)| [。，、；：！？）।،؟]|[(\[{（。，、；：！？] "
)
_WORD = re.compile(r"\w+")
# Joining or splitting one word can match one more word of the reference by chance.
_MIN_MATCH_DIFFERENCE = 2
_REFERENCE_ERROR = (
    t"The judge requires references. Use a model trained with {Parameter('no_reference', True)}."
)


def apply_judge(
    judge: PairwiseJudge, pairs: pd.DataFrame, context: JudgeContext = judges.DEFAULT_CONTEXT
) -> Preferences:
    """Call `judge.predict_preferences` on `pairs`, and validate the input and the result.

    For every judge, equal translations tie, and an empty translation loses to a non-empty one.

    Args:
        judge: A stored model, a `MetricJudge` or a plug-in.
        pairs: As for `PairwiseJudge.predict_preferences`. The judge does not receive a `label`.
        context: Passed on if `judge.predict_preferences` has a parameter of this name.

    Returns:
        The preferences, with attributions if `context.should_attribute` is set.

    Raises:
        InputError: `pairs` lacks references or scores that `judge` requires, a score is on another
            scale than in training, or the result is not one probability for each pair.
    """
    description = get_description(judge)
    required_names = description.score_names
    tables = {n: pairs.reindex(columns=[f"{n}_{side}" for side in SIDES]) for n in required_names}
    present_names = [name for name, table in tables.items() if table.count().any()]
    external_scores.require_scores(required_names, present_names, "This judge")
    if description.score_ranges:
        external_scores.require_same_scale(pairs, description.score_ranges)
    if judge.needs_reference and not all(map(any, pairs["references"])):
        raise InputError(_REFERENCE_ERROR)
    predict: Callable[..., object] = judge.predict_preferences
    keywords = {"context": context} if "context" in inspect.signature(predict).parameters else {}
    result = predict(pairs.drop(columns="label", errors="ignore"), **keywords)
    prefix = f"predict_preferences of the judge {judge.signature} must return"
    preferences = _validate_preferences(result, prefix, len(pairs))

    texts_a, texts_b = (pairs[f"translation_{side}"].to_numpy() for side in SIDES)
    has_one_empty_side = (texts_a == "") != (texts_b == "")
    preferences = _override_probabilities(preferences, texts_a == texts_b, 0.5)
    preferences = _override_probabilities(preferences, has_one_empty_side, texts_a != "")
    probabilities = preferences.probabilities
    if len(invalid_values := probabilities[~((probabilities >= 0) & (probabilities <= 1))]):
        raise InputError(f"{prefix} probabilities from 0 to 1, not {invalid_values[0]}.")
    if not context.should_attribute:
        return preferences
    attributions = preferences.get_attributions()
    empty_terms = np.where(has_one_empty_side, probabilities - 0.5, 0)
    group_names = [*attributions.group_names, _EMPTY_OUTPUT_GROUP]
    values = np.column_stack([attributions.values, empty_terms])
    return replace(preferences, attributions=judges.Attributions(group_names, values))


def _validate_preferences(result: object, prefix: str, pair_count: int) -> Preferences:
    if not isinstance(result, Preferences):
        raise InputError(f"{prefix} Preferences, not {type(result).__name__}.")
    probabilities, attributions = result.probabilities, result.get_attributions()
    for name, array, expected_shape in (
        ("probabilities", probabilities, (pair_count,)),
        ("attributions", attributions.values, (pair_count, len(attributions.group_names))),
    ):
        if np.shape(array) != expected_shape:
            raise InputError(f"{prefix} {name} of shape {expected_shape}, not {np.shape(array)}.")
    return result


def _override_probabilities(
    preferences: Preferences, mask: np.ndarray, values: np.ndarray | float
) -> Preferences:
    """Return `preferences` with probabilities `values` and zero attributions at `mask`."""
    if attributions := preferences.attributions:
        attributions = replace(attributions, values=attributions.values * ~mask[:, None])
    probabilities = np.where(mask, values, preferences.probabilities)
    return replace(preferences, probabilities=probabilities, attributions=attributions)


def tie_spacing_wins(pairs: pd.DataFrame, preferences: Preferences) -> Preferences:
    """Return `preferences` with ties for the `pairs` whose translations differ only in spaces.

    Length and character features reward a longer text, so padding would otherwise win. A winner
    remains if its spacing matches at least `_MIN_MATCH_DIFFERENCE` more reference words.
    """
    texts_a, texts_b = (pairs[f"translation_{side}"].tolist() for side in SIDES)
    unspaced_texts = {text: text.replace(" ", "") for text in {*texts_a, *texts_b}}
    is_tie, references = np.zeros(len(pairs), bool), pairs["references"].tolist()
    for index, (text_a, text_b) in enumerate(zip(texts_a, texts_b, strict=True)):
        if text_a != text_b and unspaced_texts[text_a] == unspaced_texts[text_b]:
            reference_words = _count_words(" ".join(references[index]))
            match_count_a = (_count_words(text_a) & reference_words).total()
            match_count_b = (_count_words(text_b) & reference_words).total()
            sign = np.sign(preferences.probabilities[index] - 0.5)
            is_tie[index] = sign * (match_count_a - match_count_b) < _MIN_MATCH_DIFFERENCE
    return _override_probabilities(preferences, is_tie, 0.5)


def _count_words(text: str) -> Counter[str]:
    return Counter(_WORD.findall(text.casefold()))


def remove_punctuation_padding(pairs: pd.DataFrame) -> pd.DataFrame:
    """Return `pairs` without the spaces beside punctuation that their references do not have."""

    def strip_padding(text: str, references: Sequence[str]) -> str:
        def strip_match(match: re.Match[str]) -> str:
            return match[0] if any(match[0] in r for r in references) else match[0].strip()

        return _PADDED_PUNCTUATION.sub(strip_match, text)

    for column in (f"translation_{side}" for side in SIDES):
        texts = pairs[column].tolist()
        if padded_texts := set(filter(_PADDED_PUNCTUATION.search, set(texts))):
            texts = [
                strip_padding(text, references) if text in padded_texts else text
                for text, references in zip(texts, pairs["references"], strict=True)
            ]
            pairs = pairs.assign(**{column: pd.Series(texts, pairs.index, object)})
    return pairs


def check_judge_options(
    judge: PairwiseJudge, use_scores: ScorePatterns | None, no_reference: bool
) -> None:
    """Raise `InputError` if `use_scores` or `no_reference` contradicts how `judge` was trained."""
    score_names = get_description(judge).score_names
    if no_reference and judge.needs_reference:
        raise InputError(_REFERENCE_ERROR)
    if use_scores and not score_names:
        raise InputError(
            t"{Parameter('use_scores')} is invalid with a judge that has no score features. Train "
            t"a model with {Parameter('use_scores')}, and pass it to {Parameter('model')}."
        )
    external_scores.select_score_names(use_scores, score_names, "The judge's")


def get_default_language_pair(judge: PairwiseJudge) -> str:
    """Return the training language pair of `judge` if it has exactly one, otherwise ""."""
    language_pairs = get_description(judge).language_pairs
    return language_pairs[0] if len(language_pairs) == 1 else ""


def resolve_language_pairs(
    judge: PairwiseJudge, rows: pd.DataFrame
) -> tuple[pd.DataFrame, list[str]]:
    """Return `rows` with an empty `lp` set to the default of `judge`, and notes on mismatches."""
    description, notes = get_description(judge), []
    trained_pairs = list(description.language_pairs)
    if trained_pairs == [""]:
        return rows, ["The model learned from text with no language pair, so it stems no words."]
    if (default_pair := get_default_language_pair(judge)) and (rows["lp"] == "").any():
        rows = rows.replace({"lp": {"": default_pair}})
        notes.append(f"Rows with no language pair are taken for the model's, {default_pair}.")
    known_pairs = set(map(strip_language_variant, [*trained_pairs, ""]))
    input_pairs = sorted(rows["lp"].unique())
    unseen_pairs = [pair for pair in input_pairs if strip_language_variant(pair) not in known_pairs]
    if trained_pairs and unseen_pairs:
        clause = f"The model learned from {', '.join(filter(None, trained_pairs))}"
        if description.is_built_in:
            clause = "The built-in judge learned from other language pairs"
        notes.append(f"{clause}, and may judge {', '.join(unseen_pairs)} less well.")
    if "" in input_pairs:
        notes.append(describe_missing_language_pair())
    return rows, notes


def name_winners(probabilities: np.ndarray) -> np.ndarray:
    """Return "a", "b" or "tie" for each of `probabilities`."""
    return np.array(["tie", "a", "b"])[judges.compute_outcomes(probabilities)]


def predict_winners(
    judge: PairwiseJudge, corpus: Corpus, progress: Progress
) -> tuple[pd.DataFrame, list[str]]:
    """Predict the probability and the winner of every pair in `corpus` with `judge`.

    Args:
        judge: A stored model, a `MetricJudge` or a plug-in.
        corpus: The pairs, whose labels are not read.
        progress: The progress callback.

    Returns:
        A table with each pair's unmodified input columns, `p_nodeele` and `winner`, and notes.

    Raises:
        InputError: As for `apply_judge`.
    """
    pairs, language_notes = resolve_language_pairs(judge, corpus.pairs)
    preferences = apply_judge(judge, pairs, JudgeContext(progress))
    probabilities = preferences.probabilities
    new_columns = {"p_nodeele": probabilities, "winner": name_winners(probabilities)}
    table = columns.append_columns(_select_input_columns(corpus), new_columns)
    return table, [*language_notes, *corpus.pairing_notes, *preferences.notes]


def _select_input_columns(corpus: Corpus) -> pd.DataFrame:
    """Return the input columns of `corpus` by pair, suffixed `_a` and `_b` for a scored table."""
    rows_a, rows_b = (corpus.input_rows.iloc[corpus.pairs[f"row_{side}"]] for side in SIDES)
    if not corpus.is_scored.any():
        return rows_a
    rows_a, rows_b, table = rows_a.reset_index(drop=True), rows_b.reset_index(drop=True), {}
    for header in corpus.input_rows.columns:
        name = corpus.column_names.get(header, "")
        if name in (*columns.CONTEXT_COLUMNS, "source") or columns.is_reference_column(name):
            table[header] = rows_a[header]
        else:
            table |= {f"{header}_a": rows_a[header], f"{header}_b": rows_b[header]}
    return pd.DataFrame(table)
