"""Inter-annotator agreement: Cohen's kappa and Krippendorff's alpha.

The field names of `Kappa` and `Agreement` are keys of the JSON output of `check`.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from nodeele.corpus.corpus import Corpus
from nodeele.corpus.labels import LABELS


@dataclass(frozen=True)
class Kappa:
    """The agreement of the annotators `a` and `b`.

    Attributes:
        pairs: The number of pairs that both judged.
        observed: The fraction of those with equal labels.
        kappa: Cohen's kappa, or None if both used a single, identical label.
    """

    a: str
    b: str
    pairs: int
    observed: float
    kappa: float | None


@dataclass(frozen=True)
class Agreement:
    """The agreement over the pairs that at least two annotators judged, excluding the mediator.

    Attributes:
        annotators: The sorted names.
        pairs: The number of those pairs.
        disagreements: The number of pairs with different labels.
        settled: The number of disagreements that the mediator judged.
        kappas: The agreement of each two annotators.
        alpha: Krippendorff's alpha, if there are more than two annotators.
    """

    annotators: list[str]
    pairs: int
    disagreements: int
    settled: int
    kappas: list[Kappa]
    alpha: float | None

    @classmethod
    def from_corpus(cls, corpus: Corpus, include_kappas: bool = True) -> Self | None:
        """Return the agreement in `corpus`, or None if no pair has two annotators.

        Without `include_kappas`, `kappas` is empty for more than two annotators.
        """
        if corpus.votes.empty:
            return None
        votes, mediated_indices = select_overlapping_votes(corpus)
        if votes.empty:
            return None
        votes = votes.assign(code=pd.Index(LABELS).get_indexer(votes["label"]))
        counts = np.zeros((len(corpus), len(LABELS)))
        np.add.at(counts, (votes["pair"], votes["code"]), 1)
        is_disputed = (counts > 0).sum(axis=1) > 1
        names = sorted(votes["annotator"].unique())
        return cls(
            annotators=names,
            pairs=int(counts.any(axis=1).sum()),
            disagreements=int(is_disputed.sum()),
            settled=int(is_disputed[mediated_indices].sum()),
            kappas=_compute_kappas(votes) if include_kappas or len(names) == 2 else [],
            alpha=_compute_alpha(counts[counts.any(axis=1)]) if len(names) > 2 else None,
        )

    @property
    def coefficient(self) -> float | None:
        """Cohen's kappa for two annotators, and Krippendorff's alpha for more."""
        return self.alpha if len(self.annotators) > 2 else self.kappas[0].kappa

    def format_note(self, mediator: str | None) -> str:
        name = "Krippendorff's alpha" if len(self.annotators) > 2 else "Cohen's kappa"
        value = "undefined" if self.coefficient is None else f"{self.coefficient:.2f}"
        mediator_note = f" {mediator} settles {self.settled:,} of those." if mediator else ""
        return (
            f"{len(self.annotators)} annotators ({name} {value}). Pairs that they share: "
            f"{self.pairs:,}, of which they disagree on {self.disagreements:,}.{mediator_note}"
        )


def compute_agreement_by_genre(corpus: Corpus) -> dict[str | None, Agreement | None]:
    """Return the agreement in `corpus` under the key None, and by genre if it has several."""
    masks = corpus.genre_masks.items()
    return {genre: Agreement.from_corpus(corpus.select_pairs(mask)) for genre, mask in masks}


def select_overlapping_votes(corpus: Corpus) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the votes on multiply annotated pairs of `corpus`, and the mediated pairs' indices.

    The column `pair` of the votes is an index into `corpus.pairs`.
    """
    votes = corpus.votes.merge(corpus.pairs[["row_a", "row_b"]].assign(pair=range(len(corpus))))
    is_mediator_vote = votes["annotator"] == corpus.mediator
    mediated_indices = votes["pair"][is_mediator_vote].to_numpy(int)
    votes = votes[~is_mediator_vote]
    return votes[votes.duplicated("pair", keep=False)], mediated_indices


def _compute_kappas(votes: pd.DataFrame) -> list[Kappa]:
    rater_ids, names = pd.factorize(votes["annotator"], sort=True)
    votes = votes[["pair", "code"]].assign(rater=rater_ids)
    joined = votes.merge(votes, on="pair").query("rater_x < rater_y")
    matrix_ids, keys = pd.factorize(joined["rater_x"] * len(names) + joined["rater_y"], sort=True)
    confusion = np.zeros((len(keys), len(LABELS), len(LABELS)))
    np.add.at(confusion, (matrix_ids, joined["code_x"], joined["code_y"]), 1)
    sizes = confusion.sum(axis=(1, 2))
    observed = confusion.trace(axis1=1, axis2=2) / sizes
    expected = (confusion.sum(axis=1) * confusion.sum(axis=2)).sum(axis=1) / sizes**2
    names_a, names_b = (names[indices] for indices in divmod(keys.to_numpy(), len(names)))
    columns = (c.tolist() for c in (names_a, names_b, sizes.astype(int), observed, expected))
    return [
        Kappa(a, b, size, p_o, (p_o - p_e) / (1 - p_e) if p_e < 1 else None)
        for a, b, size, p_o, p_e in zip(*columns, strict=True)
    ]


def _compute_alpha(counts: np.ndarray) -> float | None:
    """Return Krippendorff's nominal alpha from the `counts` of each label for each pair."""
    vote_counts, totals = counts.sum(axis=1), counts.sum(axis=0)
    observed = np.sum((vote_counts**2 - np.sum(counts**2, axis=1)) / (vote_counts - 1))
    expected = (totals.sum() ** 2 - totals @ totals) / (totals.sum() - 1)
    return float(1 - observed / expected) if expected else None
