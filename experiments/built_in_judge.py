"""Train the plain built-in judge from the Apache-2.0 and MIT data sets.

    NODEELE_DATA=DIR python experiments/built_in_judge.py

Unconstrained weights overfit a corpus, and then do worse than chrF on others. The weights are
therefore non-negative and shrunk towards a nearly uniform prior, with the L2 strength that
leave-one-corpus-out validation selects.
"""

from statistics import mean

import numpy as np
from public import format_markdown_table, publish_table
from scipy.optimize import minimize
from scipy.special import expit
from training_pool import CREDITS, HUMAN_LABELLED_CORPORA, TrainingPool

from nodeele.features import similarity
from nodeele.models import storage
from nodeele.models.examples import RowLayout, Scaler
from nodeele.models.linear import LinearWeights

# DEMETR's pairs are synthetic, so they get a lower weight.
CORPUS_WEIGHTS = {"bio-mqm": 1.0, "ted-mqm": 1.0, "demetr": 0.1}
LAYOUT = RowLayout(tuple(name for group in similarity.GROUPS for name in group.features))
# Narrow features overfit more easily than overlaps, so their prior weight is lower.
OVERLAP_FEATURES = [name for group in similarity.GROUPS[:2] for name in group.features]
PRIOR_DIRECTION = np.array(
    [1 if name in OVERLAP_FEATURES else 0.75 for name in LAYOUT.feature_names]
)
# Flags are too rare here for their weight to be learned, and a changed dose must count.
PRIOR_DIRECTION[LAYOUT.feature_names.index("no_risks")] = 4
L2_STRENGTHS = (0.003, 0.03, 0.3, 3.0)
# Two corpora cannot resolve a smaller difference, so the stronger penalty is then preferred.
ACCURACY_TOLERANCE = 0.001


def fit_weights(
    pool: TrainingPool, corpora: list[str], l2_strength: float
) -> tuple[Scaler, np.ndarray]:
    """Return the scaler and the weight of each feature difference, fitted on `corpora`."""
    scaler = Scaler.fit(
        LAYOUT, pool.examples[pool.select_corpora(*set(corpora) & set(HUMAN_LABELLED_CORPORA))]
    )
    rows, sample_weights = (
        scaler.scale_examples(pool.examples),
        pool.compute_sample_weights({c: CORPUS_WEIGHTS[c] for c in corpora}),
    )
    winners = rows.values[:, : LAYOUT.difference_count] * (2 * rows.target - 1)[:, None]

    def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        margins, deviation = (
            winners @ weights,
            weights
            - PRIOR_DIRECTION * (weights @ PRIOR_DIRECTION) / (PRIOR_DIRECTION @ PRIOR_DIRECTION),
        )
        loss = sample_weights @ np.logaddexp(0, -margins) + l2_strength / 2 * deviation @ deviation
        return loss, l2_strength * deviation - (sample_weights * expit(-margins)) @ winners

    zeros, bounds = np.zeros(len(PRIOR_DIRECTION)), [(0.0, None)] * len(PRIOR_DIRECTION)
    return scaler, minimize(compute_loss_and_gradient, zeros, jac=True, bounds=bounds, tol=1e-12).x


def compute_held_out_margins(pool: TrainingPool, l2_strength: float) -> np.ndarray:
    margins = np.full(len(pool.table), np.nan)
    for corpus in HUMAN_LABELLED_CORPORA:
        scaler, weights = fit_weights(
            pool, [other for other in CREDITS if other != corpus], l2_strength
        )
        rows = scaler.scale_examples(pool.examples[pool.select_corpora(corpus)])
        margins[pool.select_corpora(corpus)] = rows.values[:, : len(weights)] @ weights
    return margins


def main() -> None:
    pool = TrainingPool.from_corpora(list(CREDITS), [*LAYOUT.feature_names, "chrf"], encoder=None)
    first, second = pool.examples.features.select_columns(["chrf"])[
        pool.examples.translation_indices.T, 0
    ]
    held_out = {
        l2_strength: compute_held_out_margins(pool, l2_strength) for l2_strength in L2_STRENGTHS
    }
    accuracies = {
        name: [
            pool.compute_accuracy(margins, corpus_name) for corpus_name in HUMAN_LABELLED_CORPORA
        ]
        for name, margins in [(None, first - second), *held_out.items()]
    }
    best = max(mean(accuracies[l2_strength]) for l2_strength in L2_STRENGTHS)
    l2_strength = max(
        l2_strength
        for l2_strength in L2_STRENGTHS
        if mean(accuracies[l2_strength]) >= best - ACCURACY_TOLERANCE
    )
    rows = [
        [
            f"Penalty {name}{', chosen' * (name == l2_strength)}" if name else "chrF",
            *(f"{100 * value:.2f}" for value in (*values, mean(values))),
        ]
        for name, values in accuracies.items()
    ]
    publish_table(
        "built-in-penalty", format_markdown_table(["", *HUMAN_LABELLED_CORPORA, "Mean"], rows)
    )

    scaler, weights = fit_weights(pool, list(CREDITS), l2_strength)
    print(*(f"{n} {w:+.3f}" for n, w in zip(LAYOUT.feature_names, weights, strict=True)), sep="\n")
    linear = LinearWeights.from_zeros(len(weights))
    linear.features[: len(weights)] = weights
    pool.save_judge(scaler, linear, mean(accuracies[l2_strength]), storage.BUILT_IN_DIRECTORY)


if __name__ == "__main__":
    main()
