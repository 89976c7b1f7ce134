"""Train each estimator on MLQE's training sets, and test it, for docs/benchmarks.md.

    python experiments/estimators.py

It downloads MLQE, multilingual BERT and t5-small, and takes about half an hour. The estimates are
kept in experiments/scored/, and made again only if they are deleted there.
"""

from statistics import mean

import pandas as pd
from public import CACHE_DIRECTORY, MLQE_PAIRS, T5, format_markdown_table, publish_table

import nodeele

# Fomicheva et al. (2020).
PAPER = {"birnn": [0.473, 0.635, 0.273, 0.371], "predest": [0.374, 0.477, 0.145, 0.190]}
# t5-small knows no other pair of the four.
PAIRS = {"light": MLQE_PAIRS, "birnn": MLQE_PAIRS, "predest": ("en-de",)}


def measure_correlation(kind: str, pair: str) -> float:
    path = CACHE_DIRECTORY / f"{kind}.{pair}.csv"
    if not path.exists():
        table = nodeele.get_dataset(f"mlqe.{pair}")
        estimator = nodeele.qe_train(table, kind, mt_model=T5 if kind == "predest" else None)
        scored = nodeele.qe_score(table, split="test20", estimator=estimator)
        CACHE_DIRECTORY.mkdir(exist_ok=True)
        scored[["human_score", estimator.name]].to_csv(path, index=False)
    r = nodeele.qe_evaluate(pd.read_csv(path)).to_frame()["r"].item()
    print(kind, pair, f"{r:.3f}", flush=True)
    return r


def build_row(label: str, values: dict[str, float]) -> list[str]:
    cells = [f"{values[pair]:.3f}" if pair in values else "" for pair in MLQE_PAIRS]
    return [label, *cells, f"{mean(values.values()):.3f}" if all(cells) else ""]


def main() -> None:
    rows = []
    for kind, pairs in PAIRS.items():
        rows.append(
            build_row(f"`{kind}`", {pair: measure_correlation(kind, pair) for pair in pairs})
        )
        if kind in PAPER:
            rows.append(build_row("the paper's", dict(zip(MLQE_PAIRS, PAPER[kind], strict=True))))
    publish_table("estimators", format_markdown_table(["Estimator", *MLQE_PAIRS, "Mean"], rows))


if __name__ == "__main__":
    main()
