"""Pairs of public systems, as measured by the judges and by sacrebleu, cached on disk.

Delete experiments/scored/system-pairs after a change to a judge.
"""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from joblib import Memory
from public import CACHE_DIRECTORY
from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.significance import PairedTest

import nodeele
from nodeele.evaluation.human_agreement import compute_standard_error
from nodeele.evaluation.sampling_units import SamplingUnits
from nodeele.evaluation.statistics import OutcomeSummary
from nodeele.models.judge import compute_outcomes

SEGMENT_COLUMNS = ["doc_id", "seg_id"]
# The encoder is slow, so it reads a sample: short segments of a few systems of each table.
ENCODER_SEGMENT_COUNT, ENCODER_SYSTEM_COUNT, ENCODER_MAX_BYTES = 100, 8, 200

cached = Memory(CACHE_DIRECTORY / "system-pairs", verbose=0).cache
logging.getLogger("sacrebleu").setLevel(logging.ERROR)
warnings.simplefilter("ignore", nodeele.InputWarning)


def read_table(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, sep="\t", keep_default_na=False, dtype={"seg_id": str, "doc_id": str})


def compute_human_scores(table: pd.DataFrame) -> pd.Series:
    """Return each system's human score: WMT's for the whole test set, or the mean of its rows."""
    column = "human_system_score" if "human_system_score" in table else "human_score"
    return pd.to_numeric(table[column]).groupby(table["system"]).mean()


def sample_for_encoder(table: pd.DataFrame) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    table = table[table["reference"].str.encode("utf-8").str.len() <= ENCODER_MAX_BYTES]
    for column, count in ("seg_id", ENCODER_SEGMENT_COUNT), ("system", ENCODER_SYSTEM_COUNT):
        table = table[table[column].isin(rng.permutation(table[column].unique().tolist())[:count])]
    return table


@cached
def compare_systems(
    path: Path, is_sample: bool = False, encoder: str | None = None
) -> pd.DataFrame:
    """Return a row for each pair of systems, with what `compare` finds on the two alone.

    `side` is 1 where the judge prefers A, and `human_side` the same for the humans' mean score.
    """
    table = sample_for_encoder(read_table(path)) if is_sample else read_table(path)
    result, humans = nodeele.compare(table, encoder=encoder)._result, compute_human_scores(table)
    outputs, rows = result.outputs, []
    for (a, b), pair in result.pair_results.items():
        verdict = pair.verdict
        row = {
            "a": a,
            "b": b,
            "side": np.sign(verdict.judge_win_rate.estimate - 0.5),
            "human_side": np.sign(humans[a] - humans[b]),
            "p_value": verdict.judge_win_rate.p_value,
            "has_failures": verdict.has_excess_failures,
            "probabilities": pair.probabilities[result.units.first_segments],
            "differ": pair.is_different[result.units.first_segments],
        }
        rows.append(row | asdict(pair.covariates))
    pairs = pd.DataFrame(rows)
    pairs.attrs["lines"] = outputs.segments[SEGMENT_COLUMNS].to_numpy()[result.units.first_segments]
    return pairs


def make_units(document_ids: Sequence[str] | np.ndarray, genres: Any = "") -> SamplingUnits:
    """Return the units of two systems' distinct lines. An empty id stands for no document."""
    count = len(document_ids)
    segments = pd.DataFrame({"genre": genres, "doc_id": document_ids}, dtype=object)
    return SamplingUnits.from_segments(segments, np.arange(count))


def measure_outcomes(line_outcomes: np.ndarray, units: SamplingUnits) -> dict[str, float]:
    """Return the columns of `compare_systems` that follow from the outcomes alone."""
    return {
        "side": np.sign(line_outcomes.sum()),
        "p_value": OutcomeSummary.from_outcomes(line_outcomes, units.clusters).p_value,
        "size": abs(line_outcomes.mean()) / 2,
        "standard_error": compute_standard_error(line_outcomes, units),
    }


@cached
def cross_validate_systems(path: Path) -> pd.DataFrame:
    """Return `compare_systems`'s rows for a trained judge's out-of-fold decisions."""
    report = nodeele.cross_validate(path, models="nodeele")
    predictions, rows = report.predictions, []
    by_pair = dict(list(predictions.groupby(["system_a", "system_b"])))
    for plain in compare_systems(path).drop(columns=["probabilities", "differ"]).to_dict("records"):
        if (pair_predictions := by_pair.get((plain["a"], plain["b"]))) is not None:
            measured = measure_outcomes(
                compute_outcomes(pair_predictions["p_nodeele"].to_numpy()),
                make_units(
                    pair_predictions["doc_id"].to_numpy(), pair_predictions["genre"].to_numpy()
                ),
            )
            copying = plain["copying"] * plain["side"] * measured["side"]
            rows.append(plain | measured | {"copying": copying})
    return pd.DataFrame(rows).assign(
        accuracy=report.to_frame()["accuracy"]["nodeele"],
        source_count=len(predictions.drop_duplicates(SEGMENT_COLUMNS)),
    )


@cached
def run_sacrebleu(path: Path) -> pd.DataFrame:
    """Return, for each pair, the side that `sacrebleu --paired-bs` finds better, or 0."""
    table = read_table(path)
    key = [name for name in SEGMENT_COLUMNS if name in table]
    texts = table.pivot(index=[*key, "reference"], columns="system", values="translation").dropna()
    references, target = (
        [texts.index.get_level_values("reference").tolist()],
        table["lp"].iloc[0][3:],
    )
    metrics = {
        "BLEU": BLEU(references=references, trg_lang=target),
        "chrF": CHRF(references=references),
    }
    for metric in metrics.values():
        _cache_statistics(metric)
    systems, rows = [(name, texts[name].tolist()) for name in table["system"].unique()], []
    for index, (baseline, _) in enumerate(systems[:-1]):
        names, *columns = PairedTest(systems[index:], metrics, None, "bs")()[1].values()
        for position, name in enumerate(names[1:], start=1):
            sides = [
                np.sign(c[0].score - c[position].score) * (c[position].p_value < 0.05)
                for c in columns
            ]
            rows.append([baseline, name, *sides])
    return pd.DataFrame(rows, columns=["a", "b", *metrics])


def _cache_statistics(metric: Any) -> None:
    """Each system is tested against many baselines, and its statistics do not depend on them."""
    extract, known = metric._extract_corpus_statistics, {}

    def get_statistics(hypotheses: list[str], references: None) -> Any:
        if (key := tuple(hypotheses)) not in known:
            known[key] = extract(hypotheses, references)
        return known[key]

    metric._extract_corpus_statistics = get_statistics
