"""Our judges beside WMT23's published metrics, for docs/benchmarks.md.

    NODEELE_DATA=DIR python experiments/against_metrics.py

It starts with an empty cache, and so encodes both tables with both encoders.
"""

import os
import tempfile
import time
from pathlib import Path

import pandas as pd
from public import find_tables, format_markdown_table, publish_table
from results import Result, run_cv_command

import nodeele
from nodeele.evaluation.classification import compute_credits
from nodeele.evaluation.statistics import estimate_proportion

MINILM = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
SCORES = "--use-scores", "metric_*"
PLAIN, SMALL, LABSE = "no encoder", "MiniLM", "`--encoder default`"
FUSED = "`--use-scores 'metric_*'`"
RUNS = {
    PLAIN: (),
    SMALL: ("--encoder", MINILM),
    LABSE: ("--encoder", "default"),
    FUSED: SCORES,
}
DOWNLOADS = {PLAIN: "none", SMALL: "0.5 GB", LABSE: "1.9 GB"}


def run_timed_cv(table: Path, options: tuple[str, ...]) -> Result:
    started = time.perf_counter()
    report = run_cv_command(table, "--models", "nodeele", *options)
    return report | {"seconds": f"{time.perf_counter() - started:.0f}"}


def format_accuracy(accuracy: float, low: float, high: float, **_: object) -> str:
    return f"{100 * accuracy:.1f} ({100 * low:.1f} to {100 * high:.1f})"


def format_lead(report: Result, metric: str) -> str:
    scores = report["models"][f"metric_{metric}"]
    return f"{100 * scores['lead']:+.1f}{' *' * scores['significant']}"


def measure_built_in_judge(table: Path) -> str:
    corpus = nodeele.read_corpus(table)
    corpus = corpus.select_pairs(corpus.is_decisive)
    margins = nodeele.load(encoder="default").predict(corpus)["p_nodeele"].to_numpy() - 0.5
    estimate = estimate_proportion(
        compute_credits(margins, corpus.preference), pd.factorize(corpus.pairs["doc_id"])[0]
    )
    return format_accuracy(estimate.value, estimate.low, estimate.high)


def main() -> None:
    paths = find_tables("wmt23-mqm")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["NODEELE_CACHE"] = cache
        reports = {
            name: [run_timed_cv(path, options) for path in paths.values()]
            for name, options in RUNS.items()
        }
        cached_seconds = [run_timed_cv(path, RUNS[LABSE])["seconds"] for path in paths.values()]
        untrained = [measure_built_in_judge(path) for path in paths.values()]

    def build_row(label: str, run: str, model: str) -> list[str]:
        return [label, *(format_accuracy(**report["models"][model]) for report in reports[run])]

    metrics = [name for name in reports[PLAIN][0]["models"] if name.startswith("metric_")]
    rows = [
        build_row("chrF", PLAIN, "chrf"),
        *(build_row(m.removeprefix("metric_"), PLAIN, m) for m in metrics),
    ]
    rows += [build_row("The usual winner", PLAIN, "usual_winner")]
    rows += [["**Built-in encoder judge, not trained**", *untrained]]
    rows += [build_row(f"**Trained, {name}**", name, "nodeele") for name in RUNS]
    publish_table("published-metrics", format_markdown_table(["", *paths], rows))

    rivals = "COMET", "XCOMET-Ensemble"
    rows = [
        [name, *(format_lead(r, m) for m in rivals for r in reports[name])]
        for name in list(RUNS)[2:]
    ]
    header = [f"{metric}, {name.split('.')[1]}" for metric in rivals for name in paths]
    publish_table("published-leads", format_markdown_table(["Lead over", *header], rows))

    rows = [
        [name, size, *(r["seconds"] for r in reports[name])] for name, size in DOWNLOADS.items()
    ]
    rows.append(["the same again, from the cache", "", *cached_seconds])
    publish_table("encoder-cost", format_markdown_table(["", "Download", *paths], rows))


if __name__ == "__main__":
    main()
