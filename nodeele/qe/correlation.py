"""Correlation of scores with human ratings: Pearson's r, Williams' test and head selection."""

import re
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd
from scipy.special import ndtri, stdtr

from nodeele.corpus.identity import compute_digest
from nodeele.errors import InputError, Parameter
from nodeele.evaluation.statistics import CONFIDENCE_LEVEL
from nodeele.version import __version__

BEST_HEAD_COLUMN = "qe_ent_best"
# Captures the layer and the head, each counted from 1.
HEAD_COLUMN = re.compile(r"qe_head_(\d+)_(\d+)")
_MIN_RATED_ROWS = 5


@dataclass(frozen=True)
class Correlation:
    """A score's signed r and its interval, or None if it is undefined. The fields are JSON keys."""

    translations: int
    r: float | None
    low: float | None
    high: float | None
    # The scores whose absolute correlation is significantly higher.
    outperformed_by: list[str]


@dataclass(frozen=True)
class WilliamsTest:
    """The test of the scores `a` and `b` on the rows that have both. The fields are JSON keys."""

    a: str
    b: str
    # |r| of `a` minus |r| of `b`.
    lead: float
    p_value: float


@dataclass(frozen=True)
class LanguagePairResult:
    """The values of one language pair, with each score's correlation and the pairwise tests."""

    human_scores: pd.Series
    values: pd.DataFrame
    scores: dict[str, Correlation]
    williams_tests: list[WilliamsTest]


@dataclass(frozen=True)
class CorrelationResult:
    """The result of `evaluate_scores`. `languages` has an item for each language pair."""

    signature: dict[str, str | int]
    languages: dict[str, LanguagePairResult]
    notes: tuple[str, ...]
    input_warnings: tuple[str, ...] = ()

    @property
    def score_names(self) -> list[str]:
        return list(dict.fromkeys(n for result in self.languages.values() for n in result.scores))


def compute_pearson_r(x: np.ndarray, y: np.ndarray) -> float:
    """Return r over the rows where neither `x` nor `y` is NaN, or NaN if it is undefined."""
    is_valid = ~np.isnan(x + y)
    x, y = x[is_valid], y[is_valid]
    if len(x) < _MIN_RATED_ROWS or not (np.ptp(x) and np.ptp(y)):
        return np.nan
    return float(np.corrcoef(x / abs(x).max(), y / abs(y).max())[0, 1])


def compute_williams_p_value(r_a: float, r_b: float, r_ab: float, size: float) -> float:
    """Return the two-sided p-value that dependent `r_a` and `r_b` are equal (Williams 1959)."""
    determinant = max(0, 1 - r_a**2 - r_b**2 - r_ab**2 + 2 * r_a * r_b * r_ab)
    variance = 2 * determinant * (size - 1) / (size - 3) + (r_a + r_b) ** 2 / 4 * (1 - r_ab) ** 3
    if abs(r_a - r_b) < 1e-9 or variance <= 0:
        return 1.0
    t_statistic = (r_a - r_b) * np.sqrt((size - 1) * (1 + r_ab) / variance)
    return float(2 * stdtr(size - 3, -abs(t_statistic)))


def _compute_influence(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the influence function of |Pearson's r| of `x` and `y`, for each row."""
    x, y = (values / abs(values).max() for values in (x, y))
    z_x, z_y = ((values - values.mean()) / values.std() for values in (x, y))
    r = np.mean(z_x * z_y)
    return np.sign(r) * (z_x * z_y - r * (z_x**2 + z_y**2) / 2)


def _estimate_effective_size(influence: np.ndarray, source_ids: np.ndarray) -> float:
    """Return the length of `influence` divided by the design effect of `source_ids` clusters."""
    independent_variance = np.square(influence).sum()
    clustered_variance = np.square(np.bincount(source_ids, influence)).sum()
    if clustered_variance <= independent_variance * (1 + 1e-9):
        return len(influence)
    return max(_MIN_RATED_ROWS, len(influence) * independent_variance / clustered_variance)


def exclude_test_sources(
    development: pd.DataFrame, test: pd.DataFrame, notes: list[str]
) -> pd.DataFrame:
    """Return the rows of `development` whose source is not in `test`, and append to `notes`."""
    is_shared = development["source"].isin(test["source"]) & (development["source"] != "")
    if (row_count := (~is_shared).sum()) < _MIN_RATED_ROWS:
        raise InputError(
            f"The development set requires at least {_MIN_RATED_ROWS} rated translations whose "
            f"source is not in the test set, but has {row_count}. Selecting a head on the test "
            "sources would overestimate its correlation."
        )
    if shared_count := is_shared.sum():
        notes.append(f"Development rows that share a source, and are left out: {shared_count:,}.")
    return development[~is_shared]


def select_best_head(heads: pd.DataFrame, human_scores: pd.Series, notes: list[str]) -> str:
    """Return the column of `heads` with the maximum |r|, and append to `notes`."""
    ratings = human_scores.to_numpy()
    r = pd.Series({name: compute_pearson_r(heads[name].to_numpy(), ratings) for name in heads})
    if r.isna().all():
        raise InputError(
            "No attention head can be selected, because human_score or every qe_head_* column is "
            "constant or missing in the development set."
        )
    name = r.abs().idxmax()
    layer, head = HEAD_COLUMN.findall(name)[0]
    option = Parameter("head", f"{layer},{head}")
    notes.append(
        f"{BEST_HEAD_COLUMN} is layer {layer}, head {head} ({option}), chosen on "
        f"{len(human_scores):,} development translations, where r is {r[name]:.3f}."
    )
    return name


def evaluate_scores(
    translations: pd.DataFrame, names: list[str], development: pd.DataFrame | None, notes: list[str]
) -> CorrelationResult:
    """Correlate the columns `names` with `human_score`, separately for each language pair.

    Args:
        translations: A row for each rated translation.
        names: The score columns. The `qe_head_*` column with maximum |r| becomes `qe_ent_best`.
        development: The rows on which to select that head, or None to omit the heads.
        notes: The notes on the input, to which this function appends.

    Returns:
        The correlations and the Williams tests.

    Raises:
        InputError: No correlation is defined, or no head can be selected.
    """
    heads = list(filter(HEAD_COLUMN.fullmatch, names))
    if heads and development is None:
        notes.append(
            f"The attention heads are left out: pass {Parameter('dev')} to choose the best on."
        )
    languages = {}
    for language_pair, rows in translations.groupby("lp", sort=False):
        values = rows[[name for name in names if name not in heads]]
        if development is not None and rows[heads].notna().any(axis=None):
            dev_rows = development[development["lp"].isin([language_pair, ""])]
            dev_rows = exclude_test_sources(dev_rows, rows, notes)
            head = select_best_head(dev_rows.reindex(columns=heads), dev_rows["human_score"], notes)
            values = values.assign(**{BEST_HEAD_COLUMN: rows[head]})
        # Each row with no source is a cluster by itself.
        source_keys = [rows["source"], np.arange(len(rows)) * (rows["source"] == "")]
        source_ids = rows.groupby(source_keys).ngroup().to_numpy()
        languages[language_pair] = _correlate_columns(values, rows["human_score"], source_ids)
    correlations = [item for result in languages.values() for item in result.scores.items()]
    if all(correlation.r is None for _, correlation in correlations):
        raise InputError(
            t"No correlation is defined: it requires at least {_MIN_RATED_ROWS} rated rows of one "
            t"language pair, with non-constant human_score and scores. The qe_head_* columns "
            t"also require {Parameter('dev')}."
        )
    if any((c.high or 0) < 0 for name, c in correlations if name in ("qe_tp", "qe_d_tp")):
        notes.append(
            "TP should rise with quality, and here it falls. If human_score is a penalty, pass "
            f"{Parameter('lower_is_better', True)}."
        )
    if translations["source"][translations["source"] != ""].duplicated().mean() > 0.1:
        notes.append("The intervals and tests allow for translations that share a source.")
    digest = compute_digest(translations[["lp", "source", "translation", "human_score", *names]])
    signature: dict[str, str | int] = {"version": __version__, "test": "williams-two-sided"}
    return CorrelationResult(signature | {"data": digest}, languages, tuple(notes))


def _correlate_columns(
    values: pd.DataFrame, human_scores: pd.Series, source_ids: np.ndarray
) -> LanguagePairResult:
    """Correlate each column of `values` with `human_scores`, clustering by `source_ids`."""
    columns, ratings = {name: values[name].to_numpy() for name in values}, human_scores.to_numpy()
    tests = []
    for a, b in combinations(columns, 2):
        has_both = ~np.isnan(columns[a] + columns[b])
        x, y, z = columns[a][has_both], columns[b][has_both], ratings[has_both]
        r_a, r_b = compute_pearson_r(x, z), compute_pearson_r(y, z)
        if not np.isnan(r_a + r_b):
            # An entropy falls as quality rises, so both scores are oriented to a positive r.
            r_ab = compute_pearson_r(x, y) * np.sign(r_a * r_b)
            influence = _compute_influence(x, z) - _compute_influence(y, z)
            effective_size = _estimate_effective_size(influence, source_ids[has_both])
            p_value = compute_williams_p_value(abs(r_a), abs(r_b), r_ab, effective_size)
            tests.append(WilliamsTest(a, b, abs(r_a) - abs(r_b), p_value))
    significant = [test for test in tests if test.p_value < 1 - CONFIDENCE_LEVEL]
    wins = [(test.a, test.b) if test.lead > 0 else (test.b, test.a) for test in significant]
    scores = {}
    for name, column in columns.items():
        has_score, r = ~np.isnan(column), compute_pearson_r(column, ratings)
        if np.isnan(r):
            scores[name] = Correlation(int(has_score.sum()), None, None, None, [])
            continue
        influence = _compute_influence(column[has_score], ratings[has_score])
        effective_size = _estimate_effective_size(influence, source_ids[has_score])
        half_width = ndtri((1 + CONFIDENCE_LEVEL) / 2) / np.sqrt(effective_size - 3)
        fisher_z = np.arctanh(np.clip(r, -1 + 1e-15, 1 - 1e-15))
        low, high = np.tanh([fisher_z - half_width, fisher_z + half_width]).tolist()
        winners = [winner for winner, loser in wins if loser == name]
        scores[name] = Correlation(len(influence), r, low, high, winners)
    return LanguagePairResult(human_scores, values, scores, tests)
