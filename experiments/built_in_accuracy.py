"""Measure the two built-in judges on the public tables that they were not trained on.

NODEELE_DATA=DIR python experiments/built_in_accuracy.py
"""

from statistics import mean

import numpy as np
import pandas as pd
from public import find_tables, format_markdown_table, publish_table

import nodeele
from nodeele.evaluation.classification import compute_credits
from nodeele.evaluation.statistics import compute_sign_flip_p_value

# The encoder judge's design was chosen on the first two sets, and not on the others.
TUNED_ON, OTHERS = ("wmt23-mqm", "wmt24-esa"), ("wmt12-ranking", "literary")
JUDGES = {"Plain": None, "Encoder": "default"}


def compute_judge_credits(corpus: nodeele.Corpus) -> dict[str, np.ndarray]:
    scores = nodeele.feature_table(corpus, features="metrics").join(
        corpus.pairs.filter(like="COMET")
    )
    margins = {
        name: nodeele.load(encoder=encoder).predict(corpus)["p_nodeele"].to_numpy() - 0.5
        for name, encoder in JUDGES.items()
    }
    for name, column in {"chrF": "chrf", "BLEU": "bleu", "COMET": "metric_COMET"}.items():
        if f"{column}_a" in scores:
            margins[name] = (scores[f"{column}_a"] - scores[f"{column}_b"]).to_numpy()
    return {name: compute_credits(margin, corpus.preference) for name, margin in margins.items()}


def measure_table(name: str) -> tuple[dict[str, float], list[str]]:
    corpus = nodeele.read_corpus(find_tables(name)[name])
    corpus = corpus.select_pairs(corpus.is_decisive)
    credits, pairs = compute_judge_credits(corpus), corpus.pairs
    documents = pd.factorize(pairs["doc_id"].where(pairs["doc_id"] != "", pairs["source"]))[0]
    p_values = [
        compute_sign_flip_p_value(credits[judge] - credits["chrF"], documents) for judge in JUDGES
    ]
    accuracies = {judge: 100 * values.mean() for judge, values in credits.items()}
    return accuracies, [" (p < 0.001)" if p < 0.001 else f" (p = {p:.2g})" for p in p_values]


def build_row(name: str, accuracies: dict[str, float], tests: list[str]) -> list[str]:
    columns = [*JUDGES, "chrF", "BLEU", "COMET"]
    cells = [f"{accuracies[judge]:.1f}" if judge in accuracies else "" for judge in columns]
    leads = (accuracies[judge] - accuracies["chrF"] for judge in JUDGES)
    return [name, *cells, *(f"{lead:+.2f}{p}" for lead, p in zip(leads, tests, strict=True))]


def main() -> None:
    tuned = {name: measure_table(name) for name in find_tables(*TUNED_ON)}
    means = {
        j: mean(accuracies[j] for accuracies, _ in tuned.values())
        for j in (*JUDGES, "chrF", "BLEU")
    }
    rows = [build_row(name, *result) for name, result in tuned.items()]
    rows.append(build_row("**Mean of these**", means, ["", ""]))
    rows += [build_row(name, *measure_table(name)) for name in find_tables(*OTHERS)]
    header = ["Table", *JUDGES, "chrF", "BLEU", "COMET", *(f"{j} less chrF" for j in JUDGES)]
    publish_table("built-in-accuracy", format_markdown_table(header, rows))


if __name__ == "__main__":
    main()
