"""Comparison of MT systems by a judge and by human samples: the pipeline and its result."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from nodeele.annotation.matching import HumanSample, SystemPair
from nodeele.corpus.columns import CONTEXT_COLUMNS
from nodeele.corpus.glossary import Glossary
from nodeele.corpus.identity import compute_digest, hash_rows
from nodeele.corpus.labels import is_significantly_negative
from nodeele.corpus.outputs import SystemOutputs
from nodeele.corpus.pairing import has_all_references
from nodeele.errors import InputError, Parameter, reject_input_mismatches
from nodeele.evaluation import human_agreement, ppi
from nodeele.evaluation import verdict as decisions
from nodeele.evaluation.sampling_units import Breakdown, SamplingUnits, compute_breakdown
from nodeele.evaluation.statistics import SIGNIFICANCE_LEVEL, OutcomeSummary
from nodeele.evaluation.verdict import RankingEntry, Regression, Verdict
from nodeele.features.extraction import Features
from nodeele.metrics import get_metric
from nodeele.metrics.inspection import Flags, Inspection, Inspector, add_corpus_metrics
from nodeele.models import judge as judges
from nodeele.models.judge import Attributions, JudgeContext, PairwiseJudge, Preferences
from nodeele.models.prediction import apply_judge, name_winners, tie_spacing_wins
from nodeele.models.storage import load_built_in_model
from nodeele.options import ComparisonOptions
from nodeele.progress import Progress
from nodeele.version import __version__

type HumanSamples = Mapping[SystemPair, HumanSample]

# High enough that a random sample of entire documents passes.
_MAX_SAMPLE_Z_SCORE = 6


@dataclass(frozen=True)
class SystemPairResult:
    """The result for two systems. Side A is `verdict.a`, and each array has an item per segment.

    Attributes:
        verdict: The win rates and the decision.
        probabilities: The judge's probability that A is better.
        outcomes: 1 where the judge prefers A, -1 where it prefers B, and 0 for a tie.
        is_different: Whether the two translations differ.
        attributions: The contribution of each feature group to `probabilities`.
        human_credits: By the index of each judged segment, the mean human credit for A.
        covariates: The inputs of the human agreement probability.
        favouring_metrics: By system, the corpus metrics on which it is the better of the two.
    """

    verdict: Verdict
    probabilities: np.ndarray
    outcomes: np.ndarray
    is_different: np.ndarray
    attributions: Attributions
    human_credits: pd.Series
    covariates: human_agreement.LeadCovariates
    favouring_metrics: dict[str, list[str]]

    @property
    def disagreeing_metrics(self) -> list[str]:
        """The names of the corpus metrics that contradict `verdict.winner`. Empty if undecided."""
        loser = {"a": self.verdict.b, "b": self.verdict.a}.get(self.verdict.winning_side)
        return [] if loser is None else self.favouring_metrics[loser]

    def swap_sides(self) -> Self:
        """Return a copy with `verdict.a` and `verdict.b` swapped, and the arrays inverted."""
        return replace(
            self,
            verdict=self.verdict.swap_sides(),
            probabilities=1 - self.probabilities,
            outcomes=-self.outcomes,
            attributions=replace(self.attributions, values=-self.attributions.values),
            human_credits=1 - self.human_credits,
        )


@dataclass(frozen=True)
class ComparisonResult:
    """The result of `run_comparison`, and the input of its report. Properties are derived.

    Attributes:
        signature: The versions, options and data digest that determine the result.
        outputs: The segments that the judge could score.
        empty_reference_count: The number of segments that are excluded for an empty reference.
        units: The lines and clusters of `outputs`.
        pair_results: The result for each of `outputs.system_pairs`.
        samples: The human judgments, for the pairs of systems that have any.
        inspection: The corpus metrics.
        flags: The risk flags.
        judge: The description of the judge.
        is_calibrated: Whether the judge has an agreement model for these language pairs.
        input_warnings: The input mismatches that were repaired or allowed.
        notes: Notes for the report.
    """

    signature: dict[str, str | int]
    outputs: SystemOutputs
    empty_reference_count: int
    units: SamplingUnits
    pair_results: dict[SystemPair, SystemPairResult]
    samples: HumanSamples
    inspection: Inspection
    flags: Flags
    judge: judges.JudgeDescription
    is_calibrated: bool
    input_warnings: tuple[str, ...]
    notes: tuple[str, ...]

    @cached_property
    def verdicts(self) -> list[Verdict]:
        return [result.verdict for result in self.pair_results.values()]

    @cached_property
    def ranking(self) -> list[RankingEntry]:
        return decisions.rank_systems(self.outputs.systems, self.verdicts)

    @cached_property
    def regressions(self) -> list[Regression]:
        """The significant `Regression`s of each system against the first, the baseline."""
        baseline, *others = self.outputs.systems
        losses = decisions.find_preference_regressions(self.verdicts, baseline, self.units)
        return [*losses, *decisions.find_flag_regressions(self.flags, baseline, others, self.units)]

    @property
    def has_differences(self) -> bool:
        """Whether `is_different` is True for any segment of any of `pair_results`."""
        return any(result.is_different.any() for result in self.pair_results.values())

    @cached_property
    def top_pair(self) -> SystemPairResult:
        """The result for the first two systems of `ranking`, with the first as A."""
        return self.get_pair_result(self.ranking[0].system, self.ranking[1].system)

    @cached_property
    def top_pair_breakdown(self) -> Breakdown:
        return compute_breakdown(self.outputs.segments, self.top_pair.outcomes, self.units)

    def get_pair_result(self, a: str, b: str) -> SystemPairResult:
        """Return the result for systems `a` and `b`, oriented in that order."""
        return self.pair_results.get((a, b)) or self.pair_results[b, a].swap_sides()

    def count_differences(self, a: str, b: str) -> tuple[int, int]:
        """Return the numbers of lines and of clusters in which systems `a` and `b` differ."""
        is_different = self.units.mark_lines(self.get_pair_result(a, b).is_different)
        return int(is_different.sum()), len(np.unique(self.units.clusters[is_different]))

    def build_segment_table(self) -> pd.DataFrame:
        """Return a DataFrame with a row per system pair and segment, its outcome and flags."""
        outputs, flags, blocks = self.outputs, self.flags.table, []
        context = outputs.segments[[*CONTEXT_COLUMNS, "source"]].assign(**outputs.reference_columns)
        labels = flags["flag"] + ": " + flags["detail"]
        texts = labels.groupby([flags["system"], flags["segment"]]).agg(" | ".join).to_dict()
        names = outputs.segment_names
        for (a, b), result in self.pair_results.items():
            block = context.assign(system_a=a, translation_a=outputs.translations[a])
            block = block.assign(system_b=b, translation_b=outputs.translations[b])
            block["p_nodeele"] = result.probabilities
            block["winner"] = name_winners(result.probabilities)
            block["flags_a"] = [texts.get((a, name), "") for name in names]
            block["flags_b"] = [texts.get((b, name), "") for name in names]
            blocks.append(block.assign(human=result.human_credits) if self.samples else block)
        return pd.concat(blocks, ignore_index=True)


def run_comparison(
    all_outputs: SystemOutputs,
    judge: PairwiseJudge,
    samples: HumanSamples,
    options: ComparisonOptions,
    glossary: Glossary | None,
    notes: Sequence[str],
    progress: Progress,
) -> ComparisonResult:
    """Judge every pair of systems on every segment, and derive the verdicts.

    Args:
        all_outputs: The translations by segment and system, including segments with no reference.
        judge: The judge of single segments.
        samples: Human judgments by pair of systems. They override `judge` for those pairs.
        options: Its fields `metrics` and `allow_input_mismatch` are used.
        glossary: The terms for the terminology check.
        notes: The caller's notes on the input, for the report.
        progress: The callback for the progress of each stage.

    Returns:
        The verdicts, corpus metrics and risk flags.

    Raises:
        InputError: A metric is unknown, or a human sample is reversed or not representative.
    """
    outputs, description = all_outputs.judgeable_subset, judges.get_description(judge)
    for name in options.metrics:
        # An unknown name must fail before the judge runs, which can take hours.
        get_metric(name, outputs.scores)
    pairs, inspector = outputs.to_pairs(), Inspector(all_outputs.to_segments(), glossary)
    context = JudgeContext(progress, inspector, should_attribute=True)
    preferences = tie_spacing_wins(pairs, apply_judge(judge, pairs, context))
    is_seen = description.find_seen_sources(outputs.segments["source"])
    proxy = Preferences(preferences.probabilities)
    # A judge overfits the judgments that it was trained on. The built-in judge predates them.
    may_be_seen = (is_seen is None or is_seen[s.segment_indices].any() for s in samples.values())
    if not description.is_built_in and any(may_be_seen):
        proxy = _predict_unbiased_proxy(pairs, is_seen is not None, progress)

    inspection = inspector.compute_inspection(progress)
    inspection = add_corpus_metrics(inspection, all_outputs, options.metrics)
    flags, features = Flags.from_inspection(inspection, all_outputs, glossary), preferences.features
    pair_count = len(outputs.system_pairs)
    units = SamplingUnits.from_segments(outputs.segments, outputs.line_indices, pair_count)
    agreement = human_agreement.select_model(description, outputs.language_pairs)

    results, input_warnings = [], [*outputs.input_warnings]
    for index, pair in enumerate(outputs.system_pairs):
        rows = slice(index * len(outputs), (index + 1) * len(outputs))
        line_outcomes = units.compute_line_outcomes(preferences.outcomes[rows])
        lead = human_agreement.LeadCovariates.from_outcomes(line_outcomes, units, features, rows)
        result = SystemPairResult(
            verdict=Verdict(*pair, OutcomeSummary.from_outcomes(line_outcomes, units.clusters)),
            probabilities=preferences.probabilities[rows],
            outcomes=preferences.outcomes[rows],
            is_different=outputs.compute_difference_mask(*pair),
            attributions=preferences.get_attributions()[rows],
            human_credits=pd.Series(dtype=float),
            covariates=lead,
            favouring_metrics=_find_favouring_metrics(inspection, outputs.systems, pair),
        )
        if (sample := samples.get(pair)) is None:
            probability = float(agreement.predict_probability(lead)) if agreement else None
            verdict = result.verdict.add_agreement(probability, flags, units)
            results.append(replace(result, verdict=verdict))
        else:
            input_warnings += _validate_sample(sample, result, options.allow_input_mismatch)
            results.append(_add_human_win_rate(result, sample, proxy.probabilities[rows], units))

    notes = [*outputs.notes, *notes, *preferences.notes, *proxy.notes]
    notes += _describe_possible_biases(samples, pair_count, is_seen)
    notes += features.notes if features else []
    return ComparisonResult(
        signature=_build_signature(judge, features, all_outputs, samples, units, glossary),
        outputs=outputs,
        empty_reference_count=len(all_outputs) - len(outputs),
        units=units,
        pair_results=_finalise_verdicts(results, units),
        samples=samples,
        inspection=inspection,
        flags=flags,
        judge=description,
        is_calibrated=agreement is not None,
        input_warnings=tuple(dict.fromkeys(input_warnings)),
        notes=(*notes, *units.notes, *flags.notes, *inspection.notes),
    )


def _predict_unbiased_proxy(pairs: pd.DataFrame, is_seen: bool, progress: Progress) -> Preferences:
    """Return a judge-independent proxy for prediction-powered inference on `pairs`, and a note.

    `is_seen` is True if the judge was trained on a judged segment, and False if that is unknown.
    """
    probabilities, consequence = np.full(len(pairs), 0.5), "no judge helps with the human estimate"
    if has_all_references(pairs):
        preferences = apply_judge(load_built_in_model(), pairs, JudgeContext(progress))
        probabilities = preferences.probabilities
        consequence = "the built-in judge helps with the human estimate in its place"
    cause = f"The model {'has' if is_seen else 'may have'} learned from judged segments"
    return Preferences(probabilities, notes=[f"{cause}, so {consequence}."])


def _find_favouring_metrics(
    inspection: Inspection, systems: list[str], pair: SystemPair
) -> dict[str, list[str]]:
    metrics_by_system: dict[str, list[str]] = {system: [] for system in pair}
    for name, scores in inspection.scores.items():
        a, b = (scores[systems.index(system)] for system in pair)
        if abs(a - b) > 1e-9:
            favours_a = (a > b) == inspection.metrics[name].higher_is_better
            metrics_by_system[pair[0] if favours_a else pair[1]].append(name)
    return metrics_by_system


def _add_human_win_rate(
    result: SystemPairResult, sample: HumanSample, probabilities: np.ndarray, units: SamplingUnits
) -> SystemPairResult:
    """Return `result` with the win rate from `sample`, in which a repeated line counts once."""
    credits = pd.Series(sample.mean_outcomes, sample.segment_indices)
    line_credits = credits.groupby(units.line_indices[credits.index]).mean()
    win_rate = ppi.estimate_human_win_rate(
        line_credits.to_numpy(),
        line_credits.index.to_numpy(),
        units.compute_line_means(probabilities),
        units.mark_lines(result.is_different),
        units.documents,
        gap_count=len(sample.skipped_segment_ids),
        coarse_blocks=None if units.name == "document" else units.coarse_blocks,
    )
    verdict = replace(result.verdict, human_win_rate=win_rate)
    return replace(result, verdict=verdict, human_credits=credits)


def _finalise_verdicts(
    results: Sequence[SystemPairResult], units: SamplingUnits
) -> dict[SystemPair, SystemPairResult]:
    """Holm-correct the p-values of `results`, and set `more_judgments` for undecided pairs."""
    verdicts, results_by_pair = decisions.correct_p_values([r.verdict for r in results]), {}
    alpha = SIGNIFICANCE_LEVEL / max(1, sum(not verdict.is_significant for verdict in verdicts))
    for result, verdict in zip(results, verdicts, strict=True):
        win_rate, count = verdict.judge_win_rate, None
        if not verdict.winner and verdict.human_win_rate:
            count = verdict.human_win_rate.estimate_additional_sample_size(alpha)
        elif not verdict.winner and win_rate.wins + win_rate.losses:
            is_different = units.mark_lines(result.is_different)
            lead = abs(win_rate.estimate - 0.5) / is_different.mean()
            documents = units.documents[is_different]
            count = ppi.estimate_initial_sample_size(lead, documents, SIGNIFICANCE_LEVEL)
        final_verdict = replace(verdict, more_judgments=count)
        results_by_pair[verdict.a, verdict.b] = replace(result, verdict=final_verdict)
    return results_by_pair


def _validate_sample(sample: HumanSample, result: SystemPairResult, allows_bias: bool) -> list[str]:
    """Return the input warnings of `sample`, or raise `InputError` if it is reversed or biased.

    With `allows_bias`, which is the option `allow_input_mismatch`, a bias is only a warning.
    """
    agreements = np.sign(sample.mean_outcomes - 0.5) * result.outcomes[sample.segment_indices]
    if sample.has_unknown_direction and is_significantly_negative(agreements):
        raise InputError(
            t"The human scores in {Parameter('judged')} correlate negatively with the judge, so "
            t"their direction may be reversed. Pass {Parameter('lower_is_better', True)} for ranks "
            t"or penalties, otherwise {Parameter('higher_is_better', True)}."
        )
    mismatches = _find_sampling_bias(sample, result)
    reject_input_mismatches(mismatches, allows_bias)
    return [*sample.input_warnings, *mismatches]


def _find_sampling_bias(sample: HumanSample, result: SystemPairResult) -> list[str]:
    """Return a message if the judge's win rate differs between `sample` and the other segments."""
    outcomes, is_different = result.outcomes, result.is_different
    is_judged = np.isin(np.arange(len(outcomes)), sample.segment_indices)
    judged, unjudged = outcomes[is_judged], outcomes[is_different & ~is_judged]
    if sample.is_recorded or not len(unjudged):
        return []
    standard_error = outcomes[is_different].std() * np.sqrt(1 / len(judged) + 1 / len(unjudged))
    if abs(judged.mean() - unjudged.mean()) <= _MAX_SAMPLE_Z_SCORE * standard_error + 1e-9:
        return []
    judged_rate, unjudged_rate = (f"{(1 + part.mean()) / 2:.0%}" for part in (judged, unjudged))
    return [
        f"The {Parameter('judged')} segments are not a random sample of these outputs: the judge "
        f"gives {result.verdict.a} {judged_rate} of them against {result.verdict.b}, and "
        f"{unjudged_rate} of the others. Draw a sheet from all the outputs, or compare only the "
        "judged part."
    ]


def _build_signature(
    judge: PairwiseJudge,
    features: Features | None,
    outputs: SystemOutputs,
    samples: HumanSamples,
    units: SamplingUnits,
    glossary: Glossary | None,
) -> dict[str, str | int]:
    frames = outputs.segments, outputs.translations, *outputs.scores.values()
    hashes = pd.DataFrame(np.column_stack([hash_rows(frame) for frame in frames]))
    credits = (pd.Series(s.mean_outcomes, s.segment_indices) for s in samples.values())
    feature_settings = features.signature if features else {}
    return {
        "version": __version__,
        **{key: value for key, value in feature_settings.items() if "bleu" not in key},
        "judge": judge.signature,
        "test": f"sign-flip{'+ppi' if samples else ''}-by-{units.name}",
        **({"glossary": glossary.digest} if glossary else {}),
        # A comparison is deterministic, so this is the judge's training seed.
        "seed": judges.get_description(judge).seed,
        "data": compute_digest(hashes, *(series.reset_index() for series in credits)),
    }


def _describe_possible_biases(
    samples: HumanSamples, pair_count: int, is_seen: np.ndarray | None
) -> Iterator[str]:
    """Yield notes on unrecorded or missing `samples`, and on the sources marked in `is_seen`."""
    if not all(sample.is_recorded for sample in samples.values()):
        yield (
            "Not all judgments come from a sheet that was drawn from these outputs, so the sample "
            "is assumed random. If its rows were picked, the human estimate is biased."
        )
    if 0 < len(samples) < pair_count:
        yield f"Humans judged {len(samples)} of the {pair_count} pairs of systems."
    if is_seen is not None and is_seen.any():
        yield (
            f"The judge learned from translations of {is_seen.sum():,} of these sources, so it may "
            "do better here than on new text."
        )
