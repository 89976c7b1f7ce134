"""Train on a few random pairs, and measure on other documents. Write docs/benchmarks.md's table.

    NODEELE_DATA=DIR python experiments/few_labels.py

Each draw tests on a random three tenths of the documents, and learns from decisive pairs of the
rest. A judge is made as `nodeele train` makes it, but from features that are extracted only once.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from public import find_tables, format_markdown_table, publish_table

import nodeele
from nodeele.features.encoder import DEFAULT_ENCODER
from nodeele.features.feature_sets import FeatureSet, load_feature_set
from nodeele.models.default_model import fit_nodeele
from nodeele.models.examples import Examples, assign_groups_to_folds
from nodeele.models.learners import prepare_training_data
from nodeele.models.training import TrainingSet, choose_prior
from nodeele.parallel import ExecutionMode, run_tasks
from nodeele.progress import ignore_progress

TUNED_ON, CONFIRMED_ON = ("wmt23-mqm", "wmt24-esa"), ("wmt12-ranking",)
SIZES, DRAWS = (80, 300, 1000), 10
PLAIN = load_feature_set()
# Each with its feature set, and whether it starts from scratch.
JUDGES = {
    "From scratch": (PLAIN, True),
    "Default": (PLAIN, False),
    "`--encoder default`": (PLAIN.add_encoder(DEFAULT_ENCODER), False),
}


def measure_lead_over_chrf(
    examples: Examples, features: FeatureSet, from_scratch: bool, size: int, seed: int
) -> float:
    is_test = assign_groups_to_folds(examples.document_ids, examples.is_decisive, 10, seed) < 3
    candidates = np.flatnonzero(examples.find_disjoint_pairs(is_test, by_document=True))
    training_examples = examples[
        np.random.default_rng(seed).choice(candidates, size, replace=False)
    ]
    prior, test = choose_prior(features, from_scratch)[0], examples[is_test]
    margins = (
        TrainingSet(training_examples, features.features, False, 0, prior)
        .fit_judge(fit_nodeele)
        .predict_margins(test)
    )
    first, second = examples.features.select_columns(["chrf"])[test.translation_indices.T, 0]
    agreement = test.compute_agreement(np.where(test.is_swapped, -margins, margins))
    return 50 * np.mean(agreement - test.compute_agreement(first - second))


def main() -> None:
    names = [*find_tables(*TUNED_ON), *find_tables(*CONFIRMED_ON)]
    leads: dict[tuple[str, int], list[float]] = {}
    for name in names:
        corpus = nodeele.read_corpus(find_tables(name)[name])
        examples = prepare_training_data(
            corpus.select_pairs(corpus.is_decisive),
            PLAIN.add_encoder(DEFAULT_ENCODER),
            ignore_progress,
        ).examples
        plain = replace(examples.features, vectors=examples.features.vectors[:, :0])
        for judge, (features, from_scratch) in JUDGES.items():
            judge_examples = examples if features.encoder else replace(examples, features=plain)
            for size in SIZES:
                draws = run_tasks(
                    partial(measure_lead_over_chrf, judge_examples, features, from_scratch, size),
                    range(DRAWS),
                    ExecutionMode.THREAD,
                )
                leads.setdefault((judge, size), []).append(float(np.mean(list(draws))))
        print(name, *(f"{values[-1]:+.2f}" for values in leads.values()), flush=True)
    rows = [
        [
            judge,
            f"{size:,}",
            *(f"{v:+.1f}" for v in values[:-1]),
            f"**{np.mean(values[:-1]):+.2f}**",
            f"{values[-1]:+.1f}",
        ]
        for (judge, size), values in leads.items()
    ]
    header = ["Judge", "Pairs", *names[:-1], "Mean of these", names[-1]]
    publish_table("few-labels", format_markdown_table(header, rows))


if __name__ == "__main__":
    main()
