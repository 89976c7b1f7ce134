"""Comparisons that human judgments decide, through `nodeele.compare`."""

from pathlib import Path

import pandas as pd
import pytest

import nodeele
from nodeele import InputError
from support import (
    fill_sheet,
    get_first_comparison,
    make_pairs_table,
    make_scored_table,
    make_system_outputs,
    make_word_order_table,
)

SOURCES, REFERENCES, OUTPUTS = make_system_outputs(200)
GOOD, BAD = OUTPUTS.values()


def compare_outputs(outputs=OUTPUTS, **options):
    return nodeele.compare(SOURCES, REFERENCES, outputs, language_pair="en-de", **options)


def draw_sheet(size=60, **options):
    return nodeele.sheet(SOURCES, REFERENCES, OUTPUTS, size=size, **options)


def compute_human_estimate(judged, **options):
    return get_first_comparison(compare_outputs(judged=judged, **options))["human"]


def render_text(result):
    return " ".join(str(result).split())


def test_human_sample_overrides_judge():
    result = compare_outputs(judged=fill_sheet(draw_sheet(30), OUTPUTS, "south"))
    entry = get_first_comparison(result)
    assert (entry["verdict"], entry["leading_side"]) == ("b", "b")
    assert entry["human_agreement_probability"] is None
    assert entry["preference"]["estimate"] > 0.9
    assert entry["human"]["high"] < 0.2
    assert entry["human"]["sample"] == "recorded"
    assert result.verdict.startswith("Humans prefer south to north")
    assert "assumed random" not in " ".join(result.notes)


def test_undecided_human_verdict_reports_additional_sample_size():
    sources, references, outputs = make_system_outputs(600)
    sheet = nodeele.sheet(sources, references, outputs, size=40)
    judged = pd.concat(
        [fill_sheet(sheet[:24], outputs, "north"), fill_sheet(sheet[24:], outputs, "south")]
    )
    result = nodeele.compare(sources, references, outputs, judged=judged)
    count = get_first_comparison(result)["human"]["more_judgments"]
    assert get_first_comparison(result)["verdict"] == "undecided"
    assert 100 < count < 560
    assert f"about {count} more judgments" in render_text(result)


def test_judgments_in_training_data_do_not_narrow_interval(order_judge):
    def measure_interval(table, judge):
        """Return the width of the interval, and whether a substitute judge was used for it."""
        result = nodeele.compare(table, judged=table[:100], judge=judge)
        estimate, notes = get_first_comparison(result)["human"], " ".join(result.notes)
        return estimate["high"] - estimate["low"], "helps with the human estimate" in notes

    # `order_judge` is correct on nearly every pair, and the built-in judge is at chance level.
    seen, unseen = make_word_order_table(300), make_word_order_table(300, seed=9)
    assert measure_interval(seen, order_judge) == (measure_interval(seen, None)[0], True)
    width, is_substituted = measure_interval(unseen, order_judge)
    assert width < 0.8 * measure_interval(unseen, None)[0]
    assert not is_substituted


@pytest.mark.filterwarnings("ignore::nodeele.InputWarning")
def test_model_without_source_hashes_is_replaced_in_human_estimate():
    table = make_pairs_table(60)
    directory = Path(__file__).parents[1] / "models" / "saved" / "format-1"
    actual, expected = (
        get_first_comparison(nodeele.compare(table, judged=table[:30], judge=judge))
        for judge in (directory, None)
    )
    assert actual["human"] == expected["human"]


def test_reversed_human_scores_raise_input_error():
    table = make_scored_table(60, 4)
    options = {"systems": ["s0", "s3"], "judged": table.assign(human_score=-table["human_score"])}
    with pytest.raises(InputError, match="lower_is_better=True"):
        nodeele.compare(table, **options)
    result = nodeele.compare(table, **options, lower_is_better=True)
    assert result.verdict.startswith("Humans prefer s0 to s3")


def test_unrepresentative_sample_raises_unless_mismatch_is_allowed():
    outputs = {"old": GOOD[:40] + BAD[40:], "new": BAD[:40] + GOOD[40:]}
    subset = {name: lines[:40] for name, lines in outputs.items()}
    judged = fill_sheet(
        nodeele.sheet(SOURCES[:40], REFERENCES[:40], subset, size=40), subset, "old"
    )
    with pytest.raises(InputError, match="not a random sample of these outputs"):
        compare_outputs(outputs, judged=judged)
    result = compare_outputs(outputs, judged=judged, allow_input_mismatch=True)
    assert "not a random sample of these outputs" in result.to_dict()["input_warnings"][0]


def test_sheet_as_system_outputs_raises_input_error():
    with pytest.raises(InputError, match=r"is a judgment sheet.*judged"):
        nodeele.compare(fill_sheet(draw_sheet(), OUTPUTS, "north"))


@pytest.mark.parametrize("side", "ab")
def test_constant_label_side_raises_unless_mismatch_is_allowed(side):
    judged = draw_sheet().assign(label=side)
    with pytest.raises(InputError, match=f"60 of the 60 labels other than tie are {side}"):
        compare_outputs(judged=judged)
    result = compare_outputs(judged=judged, allow_input_mismatch=True)
    assert "by design" in result.to_dict()["input_warnings"][0]


@pytest.mark.parametrize("modification", ["blank", "deleted", "sorted", "edited"])
@pytest.mark.parametrize("is_second_sheet", [False, True])
def test_skipped_rows_are_listed_and_widen_interval(modification, is_second_sheet):
    earlier_sheets = [fill_sheet(draw_sheet(4), OUTPUTS, "north")] if is_second_sheet else []
    sheet = fill_sheet(draw_sheet(judged=earlier_sheets or None), OUTPUTS, "north")
    is_skipped = sheet.index % 6 == 1
    blanked = sheet.assign(label=sheet["label"].mask(is_skipped, ""))
    modified = {
        "blank": blanked,
        "deleted": sheet[~is_skipped],
        "sorted": blanked.sort_values("label", ascending=False),
        "edited": sheet.assign(translation_a=sheet["translation_a"].mask(is_skipped, "corrected")),
    }[modification]
    result = compare_outputs(judged=[*earlier_sheets, modified])
    estimate = get_first_comparison(result)["human"]
    assert (estimate["gaps"], estimate["high"]) == (10, 1)
    assert estimate["low"] < 50 / 60
    assert f"10 (seg_id {sheet['seg_id'][1]}, {sheet['seg_id'][7]}, " in render_text(result)


def test_contiguous_partial_sheet_has_no_gaps():
    sheet = fill_sheet(draw_sheet(), OUTPUTS, "north")
    halves = [sheet.assign(label=sheet["label"].where(sheet.index // 30 == i, "")) for i in (0, 1)]
    for judged in halves[0], sheet[:30], halves:
        assert compute_human_estimate(judged)["gaps"] == 0


def test_gap_in_overlapping_sheets_counts_once_until_mediator_labels_it():
    sheets = [fill_sheet(draw_sheet(size), OUTPUTS, "north") for size in (30, 60)]
    blanked = [s.assign(label=s["label"].mask(s.index.isin([3, 4]), "")) for s in sheets]
    assert compute_human_estimate(blanked)["gaps"] == 2
    mediated = [*blanked, sheets[0].assign(annotator="carla")]
    assert compute_human_estimate(mediated, mediator="carla")["gaps"] == 0


def test_mediator_resolves_annotator_disagreements(write_file, tmp_path):
    sheet = draw_sheet(language_pair="en-de")
    anna = fill_sheet(sheet, OUTPUTS, "north")
    ben = pd.concat([anna[:20], fill_sheet(sheet[20:], OUTPUTS, "south")])
    paths = [write_file(anna, "anna.tsv"), write_file(ben, "ben.tsv")]
    resolutions = fill_sheet(nodeele.check(paths).disagreements(), OUTPUTS, "north")
    expected = compute_human_estimate(anna)
    assert compute_human_estimate(paths)["estimate"] < 0.75
    assert compute_human_estimate([write_file(resolutions, "resolutions.tsv"), *paths]) == expected
    # The mediator's labels are ignored on the rows on which the annotators agree.
    carla = pd.concat([fill_sheet(sheet[:20], OUTPUTS, "south"), anna[20:]])
    combined = pd.concat(
        table.assign(annotator=name) for name, table in zip("ABC", (anna, ben, carla), strict=True)
    )
    for judged, mediator in ([*paths, write_file(carla, "carla.tsv")], "Carla"), (combined, "c"):
        assert compute_human_estimate(judged, mediator=mediator) == expected
    with pytest.raises(InputError, match="not among the annotators"):
        compare_outputs(judged=paths, mediator="nobody")
    with pytest.raises(InputError, match="not a random sample"):
        compare_outputs(judged=tmp_path / "resolutions.tsv")


def test_mediator_resolves_raters_of_scored_table():
    table = make_scored_table(30, 2)
    is_first = table["system"] == "s0"
    scores_by_rater = {"one": is_first * 1, "two": is_first * -9, "three": is_first * 1}
    rated = pd.concat(
        table.assign(annotator=name, human_score=scores) for name, scores in scores_by_rater.items()
    )
    options = {"judged": rated, "higher_is_better": True}
    assert nodeele.compare(table, **options).winner == "s1"
    assert nodeele.compare(table, **options, mediator="three").winner == "s0"


def test_ranking_uses_judge_win_rates_if_only_some_pairs_are_judged():
    outputs = make_system_outputs(200, north=1, south=4, third=2)[2]
    judged = fill_sheet(draw_sheet(), OUTPUTS, "north")
    judged.loc[judged.index % 2 == 0, "label"] = "tie"
    expected = compare_outputs(outputs).ranking["share"]
    assert compare_outputs(outputs, judged=judged).ranking["share"].equals(expected)
