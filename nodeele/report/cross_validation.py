"""Table builders and JSON serialisation for the cross-validation report."""

from dataclasses import asdict
from itertools import batched
from typing import Any

from nodeele.evaluation.classification import AccuracyDifference, ClassificationMetrics
from nodeele.evaluation.cross_validation import CrossValidationResult
from nodeele.evaluation.folds import NO_SCORES_SUFFIX, LearningCurve, LearningCurvePoint
from nodeele.report import content
from nodeele.report.content import ReportSummary, Table, format_interval, format_percent

type DisplayNames = dict[str, str]

_GENRES_PER_TABLE = 4
_NO_DIFFERENCE = {"lead": None, "p_value": None, "significant": None}


def serialise_cross_validation(result: CrossValidationResult) -> dict[str, Any]:
    leads = {name: asdict(lead) for name, lead in result.accuracy_differences.items()}
    models, curve = _serialise_values(result.metrics_by_model), result.learning_curve
    fold_counts = result.fold_results.score_fold_counts
    appended_scores = {"gains": _serialise_values(result.score_gains), "folds_used": fold_counts}
    return {
        "signature": result.signature,
        "pairs": result.decisive_pair_count,
        "judged_pairs": result.judged_pair_count,
        "split": result.split_description,
        "sides": dict(zip("ab", result.side_names, strict=True)),
        "subject": result.subject,
        "models": {name: models[name] | leads.get(name, _NO_DIFFERENCE) for name in models},
        "genres": {
            genre: {"pairs": metrics[result.subject].pairs, "models": _serialise_values(metrics)}
            for genre, metrics in result.metrics_by_genre.items()
        },
        "appended_scores": appended_scores if fold_counts else None,
        "learning_curve": serialise_learning_curve(curve) if curve else None,
        "notes": list(result.notes),
    }


def _serialise_values(instances: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return `instances` with each dataclass instance converted to a dictionary."""
    return {name: asdict(instance) for name, instance in instances.items()}


def summarise_cross_validation(
    result: CrossValidationResult, names: DisplayNames | None = None
) -> ReportSummary:
    """Return the summary of `result`. Display `names` default to the models' option names."""
    names = names or {name: name for name in result.metrics_by_model}
    tables = [*build_overall_tables(result, names), *build_genre_tables(result, names)]
    tables.append(_build_smote_table(result, names))
    conclusion = _describe_accuracy(result, names)
    if result.learning_curve:
        tables.append(build_learning_curve_table(result.learning_curve))
        conclusion.append(describe_learning_curve(result.learning_curve))
    return ReportSummary("Cross-validation", conclusion, tables, result.notes, result.signature)


def build_overall_tables(result: CrossValidationResult, names: DisplayNames) -> list[Table]:
    appended = [_build_score_gain_table(result, names)] if result.score_gains else []
    return [_build_accuracy_table(result, names), *appended, _build_measure_table(result, names)]


def select_main_models(result: CrossValidationResult) -> dict[str, ClassificationMetrics]:
    """Return the metrics of the models and baselines in `result`, excluding ablations."""
    return {n: m for n, m in result.metrics_by_model.items() if n not in result.ablation_names}


def format_accuracy(result: CrossValidationResult, name: str) -> str:
    """Return the accuracy of the model `name` in percent."""
    return format_percent(result.metrics_by_model[name].accuracy)


def _describe_accuracy(result: CrossValidationResult, names: DisplayNames) -> list[str]:
    subject, metrics = result.subject, result.metrics_by_model[result.subject]
    sentences = [
        f"{names[subject]} agrees with the humans on {format_percent(metrics.accuracy)}% of "
        f"{result.decisive_pair_count:,} decisive pairs (95% interval "
        f"{format_interval(metrics.low, metrics.high)}; {result.split_description})."
    ]
    if metrics.low is not None and metrics.low <= 0.5:
        sentences.append("That is not clearly better than chance.")
    if gain := result.score_gains.get(subject):
        accuracy = format_accuracy(result, subject + NO_SCORES_SUFFIX)
        outcome = ", significantly different" if gain.significant else ": no clear difference"
        sentences.append(f"Without the appended scores it is {accuracy}%{outcome}.")
    leads = {n: d for n, d in result.accuracy_differences.items() if n not in result.ablation_names}
    groups = {
        "Significantly behind": [n for n, d in leads.items() if d.significant and d.lead <= 0],
        "Significantly ahead of": [n for n, d in leads.items() if d.significant and d.lead > 0],
        "Not clearly different from": [n for n, d in leads.items() if not d.significant],
    }
    for label, models in groups.items():
        if models:
            sentences.append(f"{label}: {', '.join(names[model] for model in models)}.")
    return sentences


def _build_accuracy_table(result: CrossValidationResult, names: DisplayNames) -> Table:
    rows = []
    for name, metrics in select_main_models(result).items():
        accuracy = format_percent(metrics.accuracy), format_interval(metrics.low, metrics.high)
        lead = result.accuracy_differences.get(name)
        rows.append([names[name], *accuracy, *(_format_difference(lead) if lead else ("", ""))])
    legend = f"lead: {names[result.subject]}'s accuracy less the row's. "
    legend += "* significant at 5%, Holm-corrected."
    return Table("Accuracy", ["model", "accuracy", "95% interval", "lead", "p"], rows, legend)


def _build_measure_table(result: CrossValidationResult, names: DisplayNames) -> Table:
    # With more than two systems, the sides A and B are arbitrary.
    sides = result.side_names if len(result.data.corpus.systems) <= 2 else ()
    rows = []
    for name, metrics in select_main_models(result).items():
        fractions = metrics.tie_aware_accuracy, *(metrics.f1_a, metrics.f1_b)[: len(sides)]
        brier, upsets = content.format_decimal(metrics.brier, 3), metrics.upset_accuracy
        rows.append([names[name], *map(format_percent, fractions), brier, format_percent(upsets)])
    header = ["model", "tie-aware", *(f"F1 {side}" for side in sides), "Brier", "upsets"]
    legend = f"tie-aware: accuracy on all {result.judged_pair_count:,} judged pairs, ties "
    legend += "included. Brier: lower is better. upsets: accuracy where the usual winner lost."
    return Table("Other measures", header, rows, legend)


def build_genre_tables(result: CrossValidationResult, names: DisplayNames) -> list[Table]:
    """Return one accuracy table per batch of genres in `result`, or none for a single genre."""
    by_genre, tables = result.metrics_by_genre, []
    for genres in batched(by_genre if len(by_genre) > 1 else (), _GENRES_PER_TABLE, strict=False):
        rows = [["decisive pairs", *(f"{by_genre[g][result.subject].pairs:,}" for g in genres)]]
        for name in select_main_models(result):
            metrics = [by_genre[genre][name] for genre in genres]
            rows.append([names[name], *(format_percent(m.accuracy) for m in metrics)])
            if name == result.subject:
                rows.append(["  95% interval", *(format_interval(m.low, m.high) for m in metrics)])
        tables.append(Table("Accuracy by genre", ["", *(g or "(none)" for g in genres)], rows))
    return tables


def _build_smote_table(result: CrossValidationResult, names: DisplayNames) -> Table:
    by_genre = result.metrics_by_genre if len(result.metrics_by_genre) > 1 else {}
    rows = []
    for name, ablation in result.smote_ablations.items():
        for genre, metrics in ("all", result.metrics_by_model), *by_genre.items():
            accuracies = [format_percent(metrics[run].accuracy) for run in (name, ablation)]
            rows.append([names[name], genre or "(none)", *accuracies])
    return Table("Accuracy with and without SMOTE", ["model", "genre", "with", "without"], rows)


def _build_score_gain_table(result: CrossValidationResult, names: DisplayNames) -> Table:
    rows = []
    for name, gain in result.score_gains.items():
        accuracies = [format_accuracy(result, run) for run in (name, name + NO_SCORES_SUFFIX)]
        rows.append([names[name], *accuracies, *_format_difference(gain)])
    counts = ", ".join(f"{name} {n}" for name, n in result.fold_results.score_fold_counts.items())
    legend = (
        "On the same folds. A score is used where its training pairs show that it helps. Folds "
        f"of {result.signature['folds']} in which {names[result.subject]} used each: {counts}."
    )
    header = ["model", "with", "without", "gain", "p"]
    return Table("Accuracy with and without the appended scores", header, rows, legend)


def _format_difference(lead: AccuracyDifference) -> tuple[str, str]:
    return _format_points(lead.lead), content.format_p_value(lead.p_value, lead.significant)


def serialise_learning_curve(curve: LearningCurve) -> dict[str, Any]:
    points = [
        {
            "share": point.fraction,
            "pairs": point.pair_count,
            "accuracy": point.accuracy.value,
            "low": point.accuracy.low,
            "high": point.accuracy.high,
            "gain": asdict(point.gain) if point.gain else None,
        }
        for point in curve.points
    ]
    return {"rising": curve.is_rising, "summary": describe_learning_curve(curve), "points": points}


def describe_learning_curve(curve: LearningCurve) -> str:
    if not (point := curve.trend_point) or not (gain := point.gain):
        return "The corpus is too small to tell whether more labels would help."
    evidence = (
        f"going from {point.pair_count:,} to {curve.points[-1].pair_count:,} training pairs "
        f"changed the accuracy by {_format_points(gain.value)} points (95% interval "
        f"{_format_points(gain.low)} to {_format_points(gain.high)})."
    )
    if curve.is_worse_than_prior:
        evidence += " The built-in judge is clearly better than the trained one."
    if curve.is_rising:
        return f"More labels would probably help: {evidence}"
    if curve.is_flat:
        return f"More labels of this kind would probably help little: {evidence}"
    return f"Whether more labels would help is not clear: {evidence}"


def build_learning_curve_table(curve: LearningCurve) -> Table:
    rows = []
    for point in curve.points:
        accuracy = point.accuracy
        gain = _format_points(point.gain.value) if point.gain else ""
        interval = format_interval(accuracy.low, accuracy.high)
        rows.append([format_training_size(point), format_percent(accuracy.value), interval, gain])
    header = ["training pairs", "accuracy", "95% interval", "gain"]
    legend = "On the same test pairs. gain: what all the labels add to the row's accuracy."
    return Table("Learning curve", header, rows, legend)


def format_training_size(point: LearningCurvePoint) -> str:
    return f"{point.pair_count:,}" if point.fraction else "none (built-in)"


def _format_points(fraction: float) -> str:
    return f"{100 * fraction:+.1f}"
