"""Human scores for training and evaluation: splits, repeated ratings and their direction."""

from dataclasses import replace

import numpy as np
import pandas as pd

from nodeele.corpus.columns import CONTEXT_COLUMNS, ReaderSettings, is_score_column
from nodeele.corpus.corpus import Corpus
from nodeele.corpus.formats import TableSources
from nodeele.corpus.identity import resolve_names
from nodeele.corpus.labels import describe_penalties, is_significantly_negative
from nodeele.corpus.reader import load_translations
from nodeele.errors import InputError, Parameter
from nodeele.options import Names
from nodeele.qe.token_scores import TokenScoreRows

# A weaker correlation is significant in a large table, but says little about its direction.
_MAX_REVERSED_CORRELATION = -0.1


def select_splits(corpus: Corpus, names: Names | None, default_prefix: str = "") -> Corpus:
    """Return the rows whose `split` is in `names` or, for None, starts with `default_prefix`."""
    column = corpus.translations["split"]
    splits = list(filter(None, column.unique()))
    selected = {s for s in splits if default_prefix and s.lower().startswith(default_prefix)}
    has_test_split = any(split.lower().startswith("test") for split in splits)
    is_ambiguous = len(splits) > 1 or (has_test_split and default_prefix == "train")
    if names is not None:
        selected = set(resolve_names(names, splits, "split"))
    elif default_prefix and not selected and is_ambiguous:
        raise InputError(
            t"The table has no {default_prefix} split. Select one with {Parameter('split')}; its "
            t"splits are: {', '.join(splits)}."
        )
    if not selected or column.isin(selected).all():
        return corpus
    note = f"Only rows of these splits are used: {', '.join(sorted(selected))}."
    corpus = corpus.select_translations(column.isin(selected))
    return replace(corpus, reading_notes=(*corpus.reading_notes, note))


def average_ratings(corpus: Corpus) -> tuple[pd.DataFrame, list[str]]:
    """Return one row per rated translation of `corpus`, with mean scores, and input notes."""
    rows, notes = corpus.translations.dropna(subset="human_score"), list(corpus.reading_notes)
    if rows.empty:
        raise InputError(
            t"No translation has a human_score, and pairwise labels cannot replace it. The columns "
            t"are: {', '.join(corpus.input_rows.columns)}. To map a column, pass "
            t"{Parameter('columns', 'human_score=NAME')}."
        )
    if unrated_count := len(corpus.translations) - len(rows):
        notes.append(f"Translations with no human score are left out: {unrated_count:,}.")
    # Rows with no source cannot be identified as ratings of the same translation.
    anonymous_ids = np.arange(len(rows)) * (rows["source"] == "").to_numpy()
    key = [*CONTEXT_COLUMNS, "split", "source", "system", "translation", anonymous_ids]
    ids = rows.groupby(key, sort=False).ngroup()
    score_names = ["human_score", *filter(is_score_column, rows.columns)]
    rows = rows.assign(**rows[score_names].groupby(ids).transform("mean"))
    if count := int(ids.duplicated().sum()):
        notes.append(f"Further ratings of a translation, averaged with its first: {count:,}.")
    return rows[~ids.duplicated()].reset_index(drop=True), notes


def read_development_set(tables: TableSources, settings: ReaderSettings) -> pd.DataFrame:
    """Return the rated translations of `tables`, or of their dev split if they have one."""
    return average_ratings(select_splits(load_translations(tables, settings), None, "dev"))[0]


def select_development_set(corpus: Corpus, test_rows: pd.DataFrame) -> pd.DataFrame | None:
    """Return the rated dev-split rows of `corpus` that are not in `test_rows`, or None."""
    splits = corpus.translations["split"]
    is_dev = splits.str.lower().str.startswith("dev") & ~splits.isin(test_rows["split"])
    is_dev &= corpus.translations["human_score"].notna()
    return average_ratings(corpus.select_translations(is_dev))[0] if is_dev.any() else None


def find_reversed_scores(
    translations: pd.DataFrame, token_scores: TokenScoreRows, column_name: str
) -> list[str]:
    """Return a mismatch for each table whose `human_score`, named `column_name`, is inverted."""
    tps = pd.Series([s.logprobs.mean() if s else np.nan for s in token_scores], translations.index)
    translations = translations.assign(tp=tps.fillna(translations.get("qe_tp", np.nan)))
    mismatches = []
    for _, rows in translations.groupby("table"):
        correlation, products = _correlate_with_tp(rows.dropna(subset="tp"))
        if correlation < _MAX_REVERSED_CORRELATION and is_significantly_negative(products):
            evidence: str | None = f"it correlates negatively with TP (r = {correlation:.2f})"
        elif is_significantly_negative(-products):
            evidence = None
        else:
            evidence = describe_penalties(rows["human_score"], column_name)
        if evidence:
            # A location starts with the table's name, as in `anna.xlsx [news], row 2`.
            table_name = rows["location"].iloc[0].rpartition(", ")[0]
            mismatches.append(
                f"{table_name}: human_score may be a penalty or a rank, since {evidence}. The "
                "estimator would assign higher values to worse translations. Pass "
                f"{Parameter('lower_is_better', True)}."
            )
    return mismatches


def _correlate_with_tp(rows: pd.DataFrame) -> tuple[float, np.ndarray]:
    """Return the partial rank correlation of TP with `human_score`, and its terms by source."""
    # TP is comparable only within an engine, and both values depend on the length.
    rows = rows.assign(length=rows["source"].map(len))
    keys = [rows["lp"], rows["system"]]
    ranks = rows[["tp", "human_score", "length"]].groupby(keys).rank(pct=True)
    centred = (ranks - ranks.groupby(keys).transform("mean")).to_numpy(float)
    values, lengths = centred[:, :2], centred[:, 2:]
    residuals = values - lengths @ np.linalg.lstsq(lengths, values)[0]
    norm = np.linalg.norm(residuals, axis=0).prod()
    if norm < 1e-9:
        return 0.0, np.zeros(0)
    products = np.bincount(pd.factorize(rows["source"])[0], residuals.prod(axis=1))
    return float(products.sum() / norm), products
