"""Measure the effect of appended QE scores and of noise columns on the judge's accuracy.

    NODEELE_DATA=DIR python experiments/appended_scores.py

Scoring with t5-small takes about 45 minutes, and is cached.
"""

from statistics import mean
from typing import Any

import numpy as np
import pandas as pd
from public import CACHE_DIRECTORY, T5, find_tables, format_markdown_table, publish_table

import nodeele

# Thirty would take two hours on paragraphs.
PASSES = {"wmt23-mqm.en-de": 5, "ted-mqm.en-de": 10}
# Ent-Best's, as chosen on MLQE's development set.
HEAD = "1,7"
NOISE_COLUMNS, SMALL_DRAWS, SMALL_PAIRS = 11, 10, 300


def run_cv(table: Any, **options: Any) -> dict[str, Any]:
    return nodeele.cross_validate(table, models="nodeele", use_scores="qe_*", **options).to_dict()


def format_gain(report: dict[str, Any]) -> list[str]:
    models, gain = report["models"], report["appended_scores"]["gains"]["nodeele"]
    accuracies = (
        f"{100 * models[name]['accuracy']:.1f}" for name in ("nodeele_no_scores", "nodeele")
    )
    return [*accuracies, f"{100 * gain['lead']:+.2f}", f"{gain['p_value']:.2g}"]


def add_noise_columns(table: pd.DataFrame, seed: int, suffixes: list[str]) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    names = [f"qe_noise{n}{suffix}" for n in range(NOISE_COLUMNS) for suffix in suffixes]
    return table.assign(**{name: rng.normal(size=len(table)) for name in names})


def sample_small_corpus(pairs: pd.DataFrame, seed: int) -> pd.DataFrame:
    sample = pairs[pairs["label"] != "tie"].sample(SMALL_PAIRS, random_state=seed)
    texts = sample.filter(regex="^(lp|doc_id|seg_id|source|translation_.|label)$")
    return add_noise_columns(
        texts.assign(reference=sample["references"].str[0]), seed, ["_a", "_b"]
    )


def main() -> None:
    real, noise = [], []
    for name, passes in PASSES.items():
        path, resume = find_tables(name)[name], CACHE_DIRECTORY / f"{name}.resume"
        scored = nodeele.qe_score(path, mt_model=T5, passes=passes, head=HEAD, resume=resume)
        for label, no_reference in (("", False), (", no reference", True)):
            report = run_cv(scored, no_reference=no_reference)
            accuracies = {
                n: m["accuracy"] for n, m in report["models"].items() if n.startswith("qe_")
            }
            best = max(accuracies, key=accuracies.__getitem__)
            real.append(
                [name + label, *format_gain(report), f"`{best}` {100 * accuracies[best]:.1f}"]
            )
            print(real[-1], report["appended_scores"]["folds_used"], flush=True)

        plain = scored.drop(columns=scored.attrs["scores"])
        noise.append([name, *format_gain(run_cv(add_noise_columns(plain, 0, [""])))[:3]])
        pairs = nodeele.read_corpus(plain).pairs
        small = [
            format_gain(run_cv(sample_small_corpus(pairs, seed))) for seed in range(SMALL_DRAWS)
        ]
        without, appended, gain = (
            mean(float(cells[index]) for cells in small) for index in range(3)
        )
        label = f"{name}, {SMALL_PAIRS} pairs"
        noise.append([label, f"{without:.1f}", f"{appended:.1f}", f"{gain:+.2f}"])
        print(*noise[-2:], flush=True)
    header = ["Table", "Without", "With", "Gain"]
    publish_table("appended", format_markdown_table([*header, "p", "Best score alone"], real))
    publish_table("noise", format_markdown_table(header, noise))


if __name__ == "__main__":
    main()
