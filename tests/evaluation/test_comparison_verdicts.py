"""The calibrated verdict and the regression gate, through `nodeele.compare`."""

from dataclasses import replace

import numpy as np
import pytest

import nodeele
from nodeele import InputError
from support import fill_sheet, get_first_comparison, make_scored_table, make_system_outputs

SOURCES, REFERENCES, OUTPUTS = make_system_outputs(200)
GOOD, BAD = OUTPUTS.values()


def compare_outputs(outputs=OUTPUTS, **options):
    return nodeele.compare(SOURCES, REFERENCES, outputs, language_pair="en-de", **options)


def mix_outputs(wins_in_ten):
    is_win = np.arange(200) % 10 < wins_in_ten
    return {"old": list(np.where(is_win, GOOD, BAD)), "new": list(np.where(is_win, BAD, GOOD))}


def render_text(result):
    return " ".join(str(result).split())


def test_small_significant_lead_is_undecided_but_fails_regression_gate():
    result = compare_outputs(mix_outputs(6))
    entry = get_first_comparison(result)
    assert (entry["verdict"], entry["leading_side"]) == ("undecided", "a")
    assert entry["significant"]
    assert 0.6 < entry["human_agreement_probability"] < 0.9
    assert (result.winner, result.worse_than_first) == (None, ["new"])
    assert result.ranking["group"].tolist() == [1, 1]
    assert f"About {entry['more_judgments']} human judgments" in render_text(result)
    for text in render_text(result), result.to_html(), result.to_latex(), result.to_json():
        assert "Undecided: old leads new in a test of 200 segments, but the chance" in text


def test_large_lead_yields_winner():
    entry = get_first_comparison(compare_outputs(mix_outputs(1)))
    assert (entry["verdict"], entry["leading_side"], entry["more_judgments"]) == ("b", "b", None)
    assert entry["human_agreement_probability"] > 0.95


def test_identical_outputs_have_no_leading_side():
    entry = get_first_comparison(compare_outputs({"one": GOOD, "copy": GOOD}))
    assert (entry["leading_side"], entry["human_agreement_probability"]) == ("none", 0.5)


def compare_with_accuracy(judge, accuracy, source_count):
    """Compare by `judge`, with its held-out `accuracy` and its `source_count` replaced."""
    model = judge._model
    provenance = replace(model.provenance, validation_accuracy=accuracy, sources=source_count)
    return compare_outputs(
        mix_outputs(8), judge=nodeele.Judge(replace(model, provenance=provenance))
    )


@pytest.mark.parametrize(("accuracy", "expected"), [(0.52, "undecided"), (0.72, "a")])
def test_verdict_of_trained_judge_depends_on_held_out_accuracy(judge, accuracy, expected):
    result = compare_with_accuracy(judge, accuracy, 10_000)
    assert get_first_comparison(result)["verdict"] == expected


@pytest.mark.parametrize(("accuracy", "source_count"), [(0.52, 500), (0.7, 10), (None, 1)])
def test_judge_at_chance_level_yields_no_winner(judge, accuracy, source_count):
    result = compare_with_accuracy(judge, accuracy, source_count)
    assert result.winner is None
    assert get_first_comparison(result)["human_agreement_probability"] == 0.5
    assert "not shown to beat chance" in result.verdict


@pytest.mark.filterwarnings("ignore::nodeele.InputWarning")
def test_trained_judge_yields_no_winner_on_unseen_language_pair(judge):
    result = nodeele.compare(SOURCES, REFERENCES, OUTPUTS, judge=judge, language_pair="en-fi")
    assert (result.winner, get_first_comparison(result)["significant"]) == (None, True)
    assert "not been measured on this language pair" in result.verdict


@pytest.mark.parametrize(
    ("flag", "corrupt_text"),
    [("empty", lambda text: ""), ("repetition", lambda text: text + " again" * 80)],
)
def test_excess_failures_block_winner_and_fail_regression_gate(flag, corrupt_text):
    corrupted = [corrupt_text(text) if i % 10 == 0 else text for i, text in enumerate(GOOD)]
    result = compare_outputs({"old": BAD, "new": corrupted})
    assert (get_first_comparison(result)["leading_side"], result.winner) == ("b", None)
    assert "empty or looping outputs" in result.verdict
    assert result.worse_than_first == ["new"]
    expected = {"system": "new", "kind": flag, "baseline_count": 0, "count": 20}
    assert expected in result.to_dict()["regressions"]
    assert compare_outputs({"old": corrupted, "new": GOOD}).worse_than_first == []


def test_flag_increase_fails_regression_gate_for_winner():
    with_numbers = [f"{text} 17" for text in GOOD[:12]] + GOOD[12:]
    result = compare_outputs({"old": BAD, "new": with_numbers})
    assert (result.winner, result.worse_than_first) == ("new", ["new"])
    expected = "new has more segments with the flag number than old: 12 against 0."
    assert expected in result.regressions


@pytest.mark.parametrize(("start", "expected"), [(180, ["new"]), (197, [])])
def test_regression_gate_detects_localised_degradation(start, expected):
    result = compare_outputs({"old": GOOD, "new": GOOD[:start] + BAD[start:]})
    assert result.worse_than_first == expected


def test_regression_gate_detects_loss_with_few_documents():
    outputs = {"old": GOOD, "new": BAD[:100] + GOOD[100:]}
    assert compare_outputs(outputs, docs=np.arange(200) // 20).worse_than_first == ["new"]


@pytest.mark.parametrize(("preferred_system", "expected"), [("north", ["south"]), ("south", [])])
def test_regression_gate_uses_judge_if_small_sample_agrees(preferred_system, expected):
    sheet = nodeele.sheet(SOURCES, REFERENCES, OUTPUTS, size=4)
    result = compare_outputs(judged=fill_sheet(sheet, OUTPUTS, preferred_system))
    assert (result.winner, result.worse_than_first) == (None, expected)


def test_truncated_output_file_loses():
    assert compare_outputs({"complete": GOOD, "cut": GOOD[:130] + [""] * 70}).winner == "complete"


@pytest.mark.parametrize(
    ("translation", "source", "expected"),
    [
        ("Das ist " + "sehr gut, " * 9, "That is good.", ["sehr gut, repeated 9 times"]),
        ("这是" + "很好" * 30, "That is good.", ["很好 repeated 30 times"]),
        ("Nein " * 9, "No " * 9, []),
        ("Inhalt " + ". " * 40 + "3", "Contents 3", []),
    ],
)
def test_repetition_flag_ignores_repetition_in_source(translation, source, expected):
    flags = nodeele.compare([source], ["Gut."], {"a": [translation], "b": ["Gut."]}).flags
    assert flags.query("flag == 'repetition'")["detail"].tolist() == expected


@pytest.mark.parametrize("has_document_ids", [False, True])
def test_repeated_lines_count_once(has_document_ids):
    def add_footers(lines, footer):
        return [text for line in lines[:24] for text in (line, footer, footer)]

    outputs = {"good": add_footers(GOOD, "Mehr lesen"), "bad": add_footers(BAD, "Weiterlesen")}
    result = nodeele.compare(
        add_footers(SOURCES, "Read more"),
        add_footers(REFERENCES, "Weiterlesen"),
        outputs,
        docs=np.arange(72) // 3 if has_document_ids else None,
    )
    data, entry = result.to_dict(), get_first_comparison(result)
    assert (result.winner, entry["wins"], entry["losses"]) == ("good", 24, 1)
    assert (data["segments"], data["repeated_segments"], len(result.segments)) == (25, 47, 72)
    assert "leaves out 47 segments" in render_text(result)


@pytest.mark.parametrize(
    "change_spaces",
    [
        lambda text: text[:-1] + " .",
        lambda text: text.replace(", ", " , "),
        lambda text: text.replace(", ", ","),
        lambda text: text.replace(" ", "", 1),
        lambda text: f"{text[:2]} {text[2:]}",
    ],
)
def test_whitespace_change_never_wins_segment(change_spaces, judge):
    def add_punctuation(lines):
        return [f"{line.replace(' ', ', ', 2)}." for line in lines]

    originals, references = add_punctuation(BAD), add_punctuation(REFERENCES)
    outputs = {"original": originals, "copy": list(map(change_spaces, originals))}
    for selected_judge in nodeele.load(), judge:
        result = nodeele.compare(SOURCES, references, outputs, judge=selected_judge)
        assert get_first_comparison(result)["losses"] == 0
        predictions = selected_judge.predict(result.segments.drop(columns="winner"))
        assert "b" not in set(predictions["winner"])


def test_padded_punctuation_does_not_change_probabilities():
    other = [f"{text}." for text in make_system_outputs(200, third=1, fourth=1)[2]["fourth"]]
    plain, padded = (
        compare_outputs({"a": [text + suffix for text in GOOD], "b": other}).segments["p_nodeele"]
        for suffix in (".", " .")
    )
    assert plain.equals(padded)


def test_original_output_outranks_copy_without_spaces():
    assert compare_outputs({"a": GOOD, "b": [text.replace(" ", "") for text in GOOD]}).winner == "a"


@pytest.mark.parametrize("system_count", [2, 3])
def test_missing_rows_raise_unless_table_is_rated_or_mismatch_is_allowed(system_count):
    table, selected_systems = make_scored_table(24, system_count), ["s0", "s1"]
    table = table.drop(table.index[table["system"] == "s1"][7:])
    unrated = table.drop(columns="human_score")
    with pytest.raises(InputError, match=r"no row for s1\. .*: 17\."):
        nodeele.compare(unrated, systems=selected_systems)
    allowed = nodeele.compare(unrated, systems=selected_systems, allow_input_mismatch=True)
    assert "no row for s1" in allowed.to_dict()["input_warnings"][0]
    for result in allowed, nodeele.compare(table, systems=selected_systems):
        assert "the 7 segments that all systems have (17 more are left out)" in result.verdict


def test_missing_rows_raise_if_score_column_is_empty():
    with pytest.raises(InputError, match="no row for s1"):
        nodeele.compare(make_scored_table(24, 2).drop(index=[1, 3]).assign(human_score=np.nan))
