"""Cross-validate on every public table, and write the tables in docs/benchmarks.md.

    NODEELE_DATA=DIR python experiments/results.py [TABLE_NAME...]

DIR holds data/scored and data/pairs. Each table's figures are kept in experiments/results/, so
naming some tables reruns only those; `--render` reruns none.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import pandas as pd
import public
from public import format_markdown_table, publish_table

RESULTS = Path(__file__).parent / "results"
# By the built-in judges.
LEARNED_FROM = ("bio-mqm", "ted-mqm")
TRAINED = ["nodeele", "nodeele_no_lstm", "paper", "svm", "rf", "logistic"]
UNTRAINED = ["bleu", "meteor", "wer", "chrf", "usual_winner"]
HEADINGS = {"nodeele_no_lstm": "no LSTM", "usual_winner": "usual winner"}

Result = dict[str, Any]


def run_cv_command(table: Path, *options: str) -> Result:
    command = [sys.executable, "-m", "nodeele", "cv", str(table), "--json", "-", *options]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def compute_calibration_error(predictions: pd.DataFrame) -> float:
    """Return the mean absolute difference of confidence and accuracy over ten equal-size bins."""
    decisive = predictions[predictions["decisive"] == 1]
    probability = decisive["p_nodeele"].to_numpy()
    confidence = np.maximum(probability, 1 - probability)
    credits = (1 + np.sign(probability - 0.5) * np.where(decisive["label"] == "a", 1, -1)) / 2
    bins = np.array_split((credits - confidence)[np.argsort(confidence, kind="stable")], 10)
    return float(np.mean([abs(errors.mean()) for errors in bins]))


def measure_table(table: Path) -> Result:
    with tempfile.TemporaryDirectory() as directory:
        predictions = Path(directory) / "predictions.tsv"
        report = run_cv_command(
            table, "--predictions", str(predictions), "--models", ",".join(TRAINED)
        )
        error = compute_calibration_error(pd.read_csv(predictions, sep="\t", low_memory=False))
    return {
        "shape": table.parent.name,
        "calibration_error": error,
        **{key: report[key] for key in ("signature", "pairs", "split", "models")},
    }


def format_accuracy(scores: Result) -> str:
    """Format an accuracy, with an arrow if it differs significantly from `nodeele`'s."""
    mark = ("↓" if scores["lead"] > 0 else "↑") if scores["significant"] else ""
    return f"{100 * scores['accuracy']:.1f}{mark}"


def build_accuracy_table(results: dict[str, Result], models: list[str]) -> str:
    rows = [
        [name, *(format_accuracy(r["models"][m]) for m in models)] for name, r in results.items()
    ]
    scored = {name: result for name, result in results.items() if result["shape"] == "scored"}
    for label, names in {
        "bio-mqm": [name for name in scored if name.startswith("bio-mqm")],
        "wmt23-mqm and wmt24-esa": [name for name in scored if not name.startswith(LEARNED_FROM)],
        "all scored": list(scored),
    }.items():
        means = (mean(scored[name]["models"][m]["accuracy"] for name in names) for m in models)
        rows.append([f"**Mean: {label}**", *(f"{100 * value:.2f}" for value in means)])
    return format_markdown_table(["Table", *(HEADINGS.get(model, model) for model in models)], rows)


def build_detail_table(results: dict[str, Result]) -> str:
    def build_row(name: str, result: Result) -> list[str]:
        scores = result["models"]["nodeele"]
        return [
            name,
            f"{result['pairs']:,}",
            f"{100 * scores['low']:.1f} to {100 * scores['high']:.1f}",
            f"{100 * scores['tie_aware_accuracy']:.1f}",
            f"{scores['brier']:.3f}",
            f"{100 * result['calibration_error']:.1f}",
        ]

    header = ["Decisive pairs", "95% interval", "Tie-aware", "Brier", "Calibration gap"]
    return format_markdown_table(
        ["Table", *header], [build_row(*entry) for entry in results.items()]
    )


def publish_results() -> None:
    results = {path.stem: json.loads(path.read_text()) for path in RESULTS.glob("*.json")}
    order = sorted(
        results, key=lambda n: (results[n]["shape"] == "pairs", n.startswith(LEARNED_FROM), n)
    )
    results = {name: results[name] for name in order}
    for name, table in {
        "trained": build_accuracy_table(results, TRAINED),
        "untrained": build_accuracy_table(results, UNTRAINED),
        "detail": build_detail_table(results),
    }.items():
        publish_table(name, table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="as in wmt23-mqm.en-de (default: all)")
    parser.add_argument("--render", action="store_true", help="only rewrite the docs' tables")
    arguments = parser.parse_args()
    if not arguments.render:
        for name, path in public.find_tables(*arguments.names).items():
            result = measure_table(path)
            (RESULTS / f"{name}.json").write_text(json.dumps(result, indent=1) + "\n")
            print(
                name, *(f"{m} {format_accuracy(result['models'][m])}" for m in TRAINED), flush=True
            )
    publish_results()


if __name__ == "__main__":
    main()
