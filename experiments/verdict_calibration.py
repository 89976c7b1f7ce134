"""Fit the probability of human agreement, and measure it on years that the fit did not see.

NODEELE_DATA=DIR python experiments/verdict_calibration.py

It prints the constants for nodeele/evaluation/human_agreement.py and writes docs/benchmarks.md.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from public import find_tables, format_markdown_table, publish_table
from scipy.optimize import minimize, minimize_scalar
from system_pairs import (
    compare_systems,
    cross_validate_systems,
    make_units,
    measure_outcomes,
    run_sacrebleu,
)

from nodeele.evaluation.human_agreement import (
    MIN_WINNER_PROBABILITY,
    PLAIN_JUDGE,
    AgreementModel,
    LeadCovariates,
)
from nodeele.models.judge import compute_outcomes

LEVEL = 0.05
# The weight of WMT23 and WMT24 together against all earlier years: users compare modern systems.
MODERN_WEIGHT = 1.5
BANDS = [0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1]
SAMPLE_SIZES = 10, 30, 100, 300


def collect_pairs(measure: Callable[..., pd.DataFrame], names: list[str]) -> pd.DataFrame:
    """Return `measure`'s rows for the tables `names`, without the pairs that humans tie."""
    paths = find_tables(directories=("system-level", "scored"))
    parts = [pd.DataFrame(measure(paths[n]).to_dict("list")).assign(table=n) for n in names]
    pairs = pd.concat(parts, ignore_index=True).query("human_side != 0")
    return pairs.assign(
        year=pairs["table"].str[:5], is_modern=pairs["table"].str.startswith("wmt2")
    )


def predict_probabilities(pairs: pd.DataFrame, model: AgreementModel) -> pd.Series:
    lead = LeadCovariates(
        *(pairs[name] for name in ("size", "standard_error", "overlap", "copying"))
    )
    return model.predict_probability(lead).mask(pairs["has_failures"], 0.5)


def compute_loss(pairs: pd.DataFrame, model: AgreementModel) -> float:
    probability = predict_probabilities(pairs, model)
    losses = -np.log(probability.where(pairs["side"] == pairs["human_side"], 1 - probability))
    means = losses.groupby(pairs["is_modern"]).mean()
    return float(means.get(False, 0) + MODERN_WEIGHT * means.get(True, 0))


def fit_model(pairs: pd.DataFrame) -> AgreementModel:
    result = minimize(
        lambda x: compute_loss(pairs, AgreementModel(*x)), [0.05, 2, 0.5, 1], method="Nelder-Mead"
    )
    return AgreementModel(*result.x.tolist())


def fit_judge_error(pairs: pd.DataFrame, divisor: float | pd.Series = 1) -> float:
    """Fit `judge_error`, as the result over `divisor`, with the plain judge's coefficients."""

    def compute_error_loss(error: float) -> float:
        return compute_loss(pairs, PLAIN_JUDGE._replace(judge_error=error / divisor))

    return float(minimize_scalar(compute_error_loss, bounds=(1e-4, 1), method="bounded").x)


def predict_held_out(pairs: pd.DataFrame, models: dict[str, AgreementModel]) -> pd.DataFrame:
    """Return `pairs` with the probability from each year's own model in `models`."""
    parts = [predict_probabilities(group, models[year]) for year, group in pairs.groupby("year")]
    return pairs.assign(probability=pd.concat(parts))


def format_winner_rates(sides: pd.Series, pairs: pd.DataFrame) -> str:
    """Return the share of pairs with a winner in `sides`, and the share of those that are wrong."""
    has_winner = sides != 0
    wrong = (
        f"{100 * (sides != pairs['human_side'])[has_winner].mean():.1f}"
        if has_winner.any()
        else "-"
    )
    return f"{100 * has_winner.mean():.0f} / {wrong}"


def format_row(label: str, pairs: pd.DataFrame) -> list[str]:
    is_significant = pairs["p_value"] < LEVEL
    is_winner = is_significant & (pairs["probability"] >= MIN_WINNER_PROBABILITY)
    led = pairs[pairs["side"] != 0]
    tests = [is_winner * pairs["side"], is_significant * pairs["side"]]
    tests += [pairs[name] for name in ("BLEU", "chrF") if name in pairs]
    return [
        label,
        f"{len(pairs):,}",
        f"{100 * led['probability'].mean():.1f}",
        f"{100 * (led['side'] == led['human_side']).mean():.1f}",
        *(format_winner_rates(sides, pairs) for sides in tests),
    ]


def format_table(title: str, groups: dict[str, pd.DataFrame]) -> str:
    rows = [format_row(label, pairs) for label, pairs in groups.items()]
    header = [title, "Pairs", "Stated", "Observed", "Verdict", "Significant"]
    return format_markdown_table(
        [*header, "sacrebleu's BLEU", "sacrebleu's chrF"][: len(rows[0])], rows
    )


def format_bands(pairs: pd.DataFrame) -> str:
    pairs, rows = pairs[pairs["side"] != 0], []
    for band, group in pairs.groupby(
        pd.cut(pairs["probability"], BANDS, right=False), observed=True
    ):
        cells = [format_row("", part)[1:4] for part in (group, group[group["is_modern"]])]
        rows.append([f"{100 * band.left:.0f} to {100 * band.right:.0f}", *cells[0], *cells[1]])
    return format_markdown_table(
        ["Band", "Pairs", "Stated", "Observed", "WMT23 and 24: pairs", "Stated", "Observed"], rows
    )


def subsample_pairs(pairs: pd.DataFrame, size: int) -> pd.DataFrame:
    """Return `pairs` as measured on `size` random lines. The covariates stay as they were."""
    rng, units = np.random.default_rng(0), make_units([""] * size)
    rows = [
        measure_outcomes(
            compute_outcomes(p)[np.sort(rng.choice(len(p), size, replace=False))], units
        )
        for p in pairs["probabilities"]
    ]
    result = pd.DataFrame(rows, pairs.index)
    return pairs.assign(**result, copying=pairs["copying"] * pairs["side"] * result["side"])


def group_by_year(pairs: pd.DataFrame) -> dict[str, pd.DataFrame]:
    return {year.upper(): group for year, group in pairs.groupby("year")} | {"All years": pairs}


def measure_plain_judge(system_level: list[str], scored: list[str]) -> None:
    def add_sacrebleu(pairs: pd.DataFrame) -> pd.DataFrame:
        paths = find_tables(directories=("system-level", "scored"))
        result = pd.concat(run_sacrebleu(paths[n]).assign(table=n) for n in pairs["table"].unique())
        return pairs.merge(result, "left", validate="one_to_one")

    pairs, others = (collect_pairs(compare_systems, names) for names in (system_level, scored))
    print("PLAIN_JUDGE", fit_model(pairs))
    models = {
        year: fit_model(pairs[pairs["year"] != year]) for year in {*pairs["year"], *others["year"]}
    }
    held_out, others = (add_sacrebleu(predict_held_out(group, models)) for group in (pairs, others))
    groups = group_by_year(held_out) | {
        "wmt23-mqm": others[others["year"] == "wmt23"],
        "wmt24-esa": others[others["year"] == "wmt24"],
        "Both of those": others[others["is_modern"]],
        "bio-mqm and ted-mqm": others[~others["is_modern"]],
    }
    publish_table("by-year", format_table("Tables", groups))
    publish_table("by-band", format_bands(held_out))
    modern = pairs[pairs["is_modern"]]
    sizes = {
        f"{n} lines": predict_held_out(subsample_pairs(modern, n), models) for n in SAMPLE_SIZES
    }
    publish_table("by-size", format_table("Test set", sizes))


def measure_other_judges(system_level: list[str], scored: list[str]) -> None:
    names = [n for n in system_level if n.startswith("wmt2")]
    groups, errors = {}, []
    for label, encoder in ("Plain", None), ("Encoder", "default"):
        pairs = collect_pairs(partial(compare_systems, is_sample=True, encoder=encoder), names)
        errors.append(fit_judge_error(pairs))
        models = {
            year: PLAIN_JUDGE._replace(judge_error=fit_judge_error(pairs[pairs["year"] != year]))
            for year in pairs["year"].unique()
        }
        groups[f"{label}, on the sample"] = predict_held_out(pairs, models)
    print("ENCODER_JUDGE", PLAIN_JUDGE.judge_error * errors[1] / errors[0])

    pairs = collect_pairs(cross_validate_systems, scored)
    accuracy_lead = pairs["accuracy"] - 0.5 / np.sqrt(pairs["source_count"]) - 0.5
    is_development = ~pairs["is_modern"]
    scale = fit_judge_error(pairs[is_development], accuracy_lead[is_development])
    print("TRAINED_JUDGE_ERROR_SCALE", scale)
    model = PLAIN_JUDGE._replace(judge_error=scale / accuracy_lead)
    pairs["probability"] = predict_probabilities(pairs, model)
    groups["Trained, bio-mqm and ted-mqm (fitted)"] = pairs[is_development]
    groups["Trained, wmt23-mqm"] = pairs[pairs["year"] == "wmt23"]
    groups["Trained, wmt24-esa"] = pairs[pairs["year"] == "wmt24"]
    publish_table("other-judges", format_table("Judge", groups))


if __name__ == "__main__":
    table_names = [list(find_tables(directories=(name,))) for name in ("system-level", "scored")]
    measure_plain_judge(*table_names)
    measure_other_judges(*table_names)
