import json
import tomllib

import pandas as pd
import pytest

import nodeele
from nodeele import InputError
from support import make_pairs_table, make_scored_table, run_logistic_cv, swap_sides

TABLE = make_pairs_table(240)
TEXTS = ["source", "reference", "translation_a", "translation_b"]
VARIED_LENGTH_TABLE = TABLE.assign(
    **{name: TABLE[name] * (1 + TABLE.index**2 % 7) for name in TEXTS}
)


def get_warnings(table, **options):
    return " ".join(nodeele.check(nodeele.read_corpus(table, **options)).warnings)


def shift_column(table, column, start, step=1):
    values = table[column].tolist()
    values[start:] = values[start + step :] + values[start : start + step]
    return table.assign(**{column: values})


def test_check_counts_valid_corpus_without_warnings(run_cli, write_file):
    table = TABLE.copy()
    table.loc[:2, "label"] = ["", "tie", "tie"]
    status, stdout, _ = run_cli("check", write_file(table), "--json", "-")
    result, counts = json.loads(stdout), table["label"].value_counts()
    assert (status, result["pairs"], result["unjudged"], result["documents"]) == (0, 239, 1, 60)
    assert result["labels"] == {label: counts[label] for label in ("a", "b", "tie")}
    assert result["systems"]["south"] == {"wins": counts["b"], "ties": 2, "losses": counts["a"]}
    assert (result["genres"]["legal"]["pairs"], result["agreement"], result["warnings"]) == (
        119,
        None,
        [],
    )
    text = run_cli("check", write_file(table))[1]
    assert ("Nothing looks wrong." in text, max(map(len, text.splitlines())) <= 80) == (True, True)


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (pd.concat([TABLE, TABLE[5:7]]), r"Duplicate rows.*: 2 \(the DataFrame, row 240, 241\)"),
        (pd.concat([TABLE, swap_sides(TABLE[:1])]).assign(annotator="x"), "Duplicate rows"),
        (pd.concat([make_scored_table(), make_scored_table()[:1]]), "Duplicate rows"),
        (
            TABLE.assign(translation_b=TABLE["translation_b"].mask(TABLE.index == 9)),
            "empty translation: 1 .*row 9",
        ),
        (TABLE.assign(translation_b=TABLE["translation_a"]), "prefer one of two equal texts"),
        (
            TABLE.assign(translation_b=TABLE["reference"]),
            "south equals the reference in 240 of 240",
        ),
        (TABLE.rename(columns={"doc_id": "dok_id"}), "pass columns='doc_id=dok_id'"),
        ([TABLE[:200], TABLE[200:].rename(columns={"label": "Urteil"})], "2 has no column label"),
        ([TABLE, TABLE.assign(translation_a=TABLE["translation_a"] + ".")], "not its texts.*: 240"),
        ([TABLE, TABLE.assign(seg_id=TABLE["seg_id"] + ".0")], "not its ids.*: 240"),
        (
            [make_scored_table().assign(human_score=range(n, 161 * n, n)) for n in (1, 9)],
            "z.normalise",
        ),
        (TABLE[:50], "Too few pairs.* about 14 points"),
        (TABLE[:5], "need 10"),
        (TABLE.assign(label=""), "0 are decisive"),
        (TABLE.assign(doc_id=["x", "y"] * 120), r"Documents are too few \(2\)"),
        (
            shift_column(TABLE, "translation_b", 100),
            "row 100: .* south is shifted.* 1 segment later",
        ),
        (
            shift_column(TABLE, "translation_a", 0, -1),
            "row 0: .* north is shifted.* 1 segment earlier",
        ),
        (shift_column(TABLE, "reference", 200), "reference is shifted"),
        (shift_column(TABLE, "label", 0), "label is shifted"),
        (shift_column(VARIED_LENGTH_TABLE, "source", 120), "source is shifted"),
        (shift_column(make_scored_table(), "translation", 40), "shifted"),
        (TABLE.replace({"label": {"a": "b", "b": "a"}}), "may be read backwards"),
        (
            pd.concat(
                [
                    TABLE.assign(annotator="x"),
                    TABLE.replace({"label": {"a": "b", "b": "a"}}).assign(annotator="y"),
                ]
            ),
            "x and y agree less",
        ),
    ],
)
def test_check_warns_about_defect(table, expected):
    assert pd.Series([get_warnings(table)]).str.contains(expected)[0], get_warnings(table)


def test_check_warns_about_empty_reference():
    table = TABLE.assign(reference=TABLE["reference"].mask(TABLE.index == 3))
    assert "empty reference, which `cv` and `train` refuse: 1" in nodeele.check(table).warnings[0]


def test_cross_validation_rejects_one_file_with_reversed_labels(write_file):
    correct_path, reversed_table = (
        write_file(TABLE[:200], "right.tsv"),
        TABLE[200:].replace({"label": {"a": "b", "b": "a"}}),
    )
    with pytest.raises(InputError, match=r"in .*wrong\.tsv clearly favour"):
        run_logistic_cv([correct_path, write_file(reversed_table, "wrong.tsv")])
    assert "backwards" not in get_warnings(reversed_table, labels="a=a,b=b")


def test_check_reports_shift_only_in_misaligned_public_table(data_directory):
    for name in ("scored/wmt24-esa.en-cs", "pairs/wmt12-ranking.en-de", "pairs/literary"):
        result = get_warnings(data_directory / f"data/{name}.tsv.gz")
        assert ("shifted" in result, "backwards" in result) == (False, False), result
    shifted_warnings = get_warnings(data_directory / "data/scored/ted-mqm.zh-en.tsv.gz")
    assert "line 2367: the translation by metricsystem5 is shifted" in shifted_warnings


def test_commands_pass_acceptance_cases(run_cli, data_directory, monkeypatch):
    monkeypatch.chdir(data_directory / "cases")
    cases = tomllib.loads((data_directory / "cases" / "cases.toml").read_text(encoding="utf-8"))[
        "case"
    ]
    results = {case["name"]: run_cli(*case["args"]) for case in cases}

    def get_compared_values(name):
        result = json.loads(results[name][1])
        result = result["comparisons"][0] if "comparisons" in result else result
        keys = "pairs labels unjudged verdict wins ties losses preference"
        return [result.get(key) for key in keys.split()]

    for case in cases:
        status, stdout, stderr = results[case["name"]]
        assert status == (2 if "refuses" in case else 0), case["name"]
        assert all(word in stderr for word in case.get("refuses", [])), case["name"]
        if "same_as" in case:
            assert get_compared_values(case["name"]) == get_compared_values(case["same_as"]), case[
                "name"
            ]
        for path, expected in case.get("expect", {}).items():
            result = json.loads(stdout)
            for key in path.split("."):
                result = result[int(key) if key.isdigit() else key]
            assert result == expected, case["name"]
