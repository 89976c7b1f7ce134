"""The comparison pipeline without human judgments, through `nodeele.compare`."""

import json

import numpy as np
import pytest

import nodeele
from nodeele import InputWarning
from support import (
    get_first_comparison,
    make_pairs_table,
    make_system_outputs,
    make_word_order_table,
)

SOURCES, REFERENCES, OUTPUTS = make_system_outputs()


def compare_outputs(outputs=OUTPUTS, references=REFERENCES, **options):
    # Several tests use the reference as a perfect output, which fails an input check.
    defaults = {"language_pair": "en-de", "allow_input_mismatch": True}
    return nodeele.compare(SOURCES, references, outputs, **defaults | options)


def join_notes(result):
    return " ".join(result.notes)


def test_verdict_is_symmetric_in_system_order():
    result, swapped = compare_outputs(), compare_outputs(dict(reversed(OUTPUTS.items())))
    entry, swapped_entry = get_first_comparison(result), get_first_comparison(swapped)
    assert (entry["verdict"], swapped_entry["verdict"], result.winner) == ("a", "b", "north")
    assert (entry["wins"], entry["p_value"]) == (swapped_entry["losses"], swapped_entry["p_value"])
    assert result.verdict == swapped.verdict
    assert str(result).startswith("north is better than south in a test of 60 segments: the chance")
    assert (result.worse_than_first, swapped.worse_than_first) == (["south"], [])
    assert result.segments["winner"].value_counts()["a"] == entry["wins"]


def test_identical_outputs_tie_on_every_segment():
    result = compare_outputs({"one": OUTPUTS["north"], "copy": OUTPUTS["north"]})
    entry = get_first_comparison(result)
    assert (entry["ties"], entry["p_value"], entry["verdict"]) == (60, 1, "undecided")
    assert (entry["preference"]["estimate"], entry["human"], result.winner) == (0.5, None, None)
    assert result.verdict == "Undecided: one and copy are the same on all 60 segments."


def test_empty_translation_loses_under_any_judge(judge):
    outputs = {
        "a": ["", "", "x " * 200 + "7", *REFERENCES[3:]],
        "b": [" ", "?", None, *REFERENCES[3:]],
    }
    for selected_judge in None, judge:
        winners = compare_outputs(outputs, judge=selected_judge).segments["winner"]
        assert winners[:3].tolist() == ["tie", "b", "a"]


def test_segments_with_empty_reference_are_excluded_and_counted():
    references = ["", "", *REFERENCES[2:]]
    result = compare_outputs(references=references)
    data = result.to_dict()
    assert (data["segments"], data["empty_references"]) == (58, 2)
    assert get_first_comparison(result)["ties"] == 0
    assert "empty reference: 2 (1, 2)" in join_notes(result)
    second_references = [REFERENCES[0], *[""] * 59]
    assert compare_outputs(references=[references, second_references]).to_dict()["segments"] == 59


@pytest.mark.parametrize(("docs", "unit"), [(None, "block"), (np.arange(400) // 20, "document")])
def test_significance_test_clusters_by_document_or_block(docs, unit):
    # System a wins every segment of twelve documents, and b every segment of eight.
    sources, references, outputs = make_system_outputs(400)
    good, bad = outputs.values()
    mixed = {"a": good[:240] + bad[240:], "b": bad[:240] + good[240:]}
    result = nodeele.compare(sources, references, mixed, docs=docs)
    assert result.to_dict()["signature"]["test"] == f"sign-flip-by-{unit}"
    entry = get_first_comparison(result)
    assert (entry["leading_side"], entry["significant"]) == ("a", False)


def test_three_systems_yield_ranking_and_corrected_p_values():
    result = nodeele.compare(*make_system_outputs(weak=6, good=1, equal=1))
    assert result.ranking["group"].to_dict() == {"good": 1, "equal": 1, "weak": 2}
    frame = result.to_frame()
    assert frame[["a", "b", "verdict"]].to_numpy().tolist() == [
        ["weak", "good", "b"],
        ["weak", "equal", "b"],
        ["good", "equal", "undecided"],
    ]
    assert frame["p_value"][0] == pytest.approx(3 * frame["uncorrected_p_value"][0])
    assert result.winner is None
    assert result.verdict.startswith("Undecided:")
    assert max(map(len, str(result).splitlines())) <= 80


def test_disagreeing_metrics_are_reported():
    # System a is slightly better on most lines, and unrelated to the reference on the others.
    outputs = make_system_outputs(a=0, b=2)[2]
    outputs["a"] = ["x" if i % 5 == 4 else text for i, text in enumerate(outputs["a"])]
    result = compare_outputs(outputs)
    assert get_first_comparison(result)["verdict"] == "a"
    assert get_first_comparison(result)["disagreeing_metrics"] == ["meteor", "wer"]
    assert "Metrics disagree with the verdict: " in str(result)
    assert get_first_comparison(compare_outputs())["disagreeing_metrics"] == []


def test_attributions_sum_to_lead_and_rank_causal_group_first(order_judge):
    punctuated = compare_outputs({"plain": REFERENCES, "marks": [f"{t}!" for t in REFERENCES]})
    assert next(iter(get_first_comparison(punctuated)["drivers"])) == "stray_punctuation"
    table = make_word_order_table(40, seed=5)
    reordered = nodeele.compare(table[table["label"] == "a"], judge=order_judge)
    assert next(iter(get_first_comparison(reordered)["drivers"])) == "learned_wording"
    with_empty = compare_outputs({"a": ["", *REFERENCES[1:]], "b": OUTPUTS["south"]})
    for result in punctuated, reordered, with_empty:
        lead = result.segments["p_nodeele"].mean() - 0.5
        drivers = get_first_comparison(result)["drivers"]
        assert sum(drivers.values()) == pytest.approx(lead, abs=1e-5)


def test_segment_probabilities_equal_predict_output(judge):
    table = make_pairs_table(30, seed=2)
    segments = nodeele.compare(table, judge=judge).segments
    assert segments["p_nodeele"].equals(judge.predict(table)["p_nodeele"])


def test_trained_judge_warns_on_unseen_language_pair(judge):
    with pytest.warns(InputWarning, match="learned from en-de, and may judge en-fi"):
        result = compare_outputs(judge=judge, language_pair="en-fi")
    assert "may judge en-fi less well" in join_notes(result)
    assert result.to_dict()["ranking"][0]["flags"]["negation"] is None
    assert "not checked" in str(result)


def test_flags_appear_in_json_ranking_and_segment_table():
    result = compare_outputs({"a": REFERENCES, "b": [f"{REFERENCES[0]} 7", "", *REFERENCES[2:]]})
    assert result.to_dict()["flags"] == [
        {"system": "b", "flag": "number", "segment": "1", "detail": "7 added"},
        {"system": "b", "flag": "empty", "segment": "2", "detail": "no text"},
    ]
    assert result.ranking["flags_number"].to_dict() == {"a": 0, "b": 1}
    assert result.segments["flags_b"][:3].tolist() == ["number: 7 added", "empty: no text", ""]


@pytest.mark.parametrize(
    ("options", "note"),
    [
        ({"glossary": {"absent": "word"}}, "No term of the glossary"),
        ({"docs": ["one", "two"] * 30}, "these documents only"),
    ],
)
def test_notes_report_unusable_glossary_or_documents(options, note):
    assert note in join_notes(compare_outputs(**options))


def test_allowed_input_mismatch_appears_in_input_warnings():
    result = nodeele.compare(REFERENCES, SOURCES, OUTPUTS, allow_input_mismatch=True)
    assert "exchanged" in result.to_dict()["input_warnings"][0]


def test_report_states_too_few_differing_segments():
    result = compare_outputs({"a": REFERENCES, "b": [""] * 5 + REFERENCES[5:]})
    assert "only 5 segments" in str(result)


def test_reports_escape_markup_and_control_characters():
    name = "<img src=x>[bold]\x1b[2J"
    result = compare_outputs({name: [f"{line} <script>" for line in REFERENCES], "b": REFERENCES})
    html, text = result.to_html(), str(result)
    assert "<img" not in html
    assert html.count("<script") == 2
    assert "[bold]" in text
    assert "\x1b" not in text
    assert json.loads(result.to_json())["systems"] == [name, "b"]
