import json
import re
from pathlib import Path

import pandas as pd
import pytest

import nodeele
from nodeele import InputError, InputWarning
from support import (
    drop_words,
    fill_sheet,
    make_parallel_texts,
    run_logistic_cv,
    shift_lines,
    swap_sides,
)

TEXTS = make_parallel_texts(80)
SOURCE, REFERENCE = TEXTS["en"], TEXTS["de"]
OUTPUTS = {"good": drop_words(REFERENCE, 1), "poor": drop_words(drop_words(REFERENCE, 2), 3)}
PAIRS = pd.DataFrame(
    {
        "lp": "en-de",
        "seg_id": range(80),
        "source": SOURCE,
        "reference": REFERENCE,
        "translation_a": OUTPUTS["good"],
        "translation_b": OUTPUTS["poor"],
        "label": "a",
    }
)
SHIFTED = PAIRS.assign(translation_b=shift_lines(OUTPUTS["poor"], 30))
GREEK_MODEL = Path(__file__).parents[2] / "models" / "saved" / "format-4"


def to_scored_table(pairs):
    blocks = [
        pairs[["lp", "seg_id", "source", "reference"]].assign(
            system=side, translation=pairs[f"translation_{side}"], human_score=score, qe_x=score
        )
        for side, score in (("a", 1), ("b", 0))
    ]
    return pd.concat(blocks).sort_index(kind="stable").reset_index(drop=True)


def shuffle_sides(pairs):
    return pd.concat([pairs[::2], swap_sides(pairs[1::2])]).sort_index()


def get_check_warnings(table):
    return " ".join(nodeele.check(nodeele.read_corpus(table)).warnings)


@pytest.mark.parametrize(
    "command",
    [
        "compare TABLE",
        "sheet TABLE -o OUT",
        "cv TABLE",
        "train TABLE -o OUT",
        "features TABLE -o OUT",
        "predict TABLE -o OUT",
        "qe score TABLE -o OUT",
        "qe train TABLE -o OUT",
        "qe evaluate TABLE",
    ],
)
def test_every_command_rejects_shifted_table(run_cli, write_file, tmp_path, command):
    paths = {"TABLE": write_file(to_scored_table(SHIFTED)), "OUT": tmp_path / "out.tsv"}
    status, stdout, stderr = run_cli(*(paths.get(word, word) for word in command.split()))
    assert (status, stdout, paths["OUT"].exists()) == (2, "", False)
    assert "table.tsv, line 63: the translation by b is shifted" in stderr
    assert "--allow-input-mismatch" in stderr


def test_qe_score_names_line_file_and_warns_once_if_allowed(write_file):
    output = write_file("\n".join(shift_lines(OUTPUTS["good"], 30)), "good.txt")
    options = {"references": REFERENCE, "logprobs": [[-0.5, -0.1]] * 80}
    with pytest.raises(InputError, match=r"good\.txt, line 31"):
        nodeele.qe_score(SOURCE, [output], **options)
    with pytest.warns(InputWarning) as caught:
        nodeele.qe_score(SOURCE, [output], **options, allow_input_mismatch=True)
    assert sum("is shifted" in str(warning.message) for warning in caught) == 1


def test_check_reports_mismatch_and_succeeds(run_cli, write_file):
    status, stdout, _ = run_cli("check", write_file(SHIFTED), "--json", "-")
    assert status == 0
    assert "line 32: the column translation_b is shifted" in json.loads(stdout)["warnings"][0]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (PAIRS.assign(reference=shift_lines(REFERENCE, 30)), "the column reference is shifted"),
        (PAIRS.assign(source=shift_lines(SOURCE, 30)), "the column source is shifted"),
        (PAIRS.assign(source=REFERENCE, reference=SOURCE), "look exchanged"),
        (PAIRS.assign(reference=SOURCE), "The source is given as the reference"),
        (PAIRS.assign(lp="en-fr"), "the column reference is in German"),
        (
            [PAIRS[40:], PAIRS.assign(reference=TEXTS["el"])[:40]],
            "DataFrame 2, row 0 onwards: .* in Greek",
        ),
        (PAIRS.assign(reference=PAIRS["reference"] + "\tNoch eine."), "tab-separated fields"),
        (PAIRS.assign(translation_a=REFERENCE), "translation_a equals the reference in 80 of 80"),
        (shuffle_sides(PAIRS.assign(translation_a=REFERENCE)), "translation_a or translation_b"),
        (shuffle_sides(SHIFTED.assign(system_a="x", system_b="y")), "by y is shifted"),
        (SHIFTED.sample(frac=1, random_state=0), "translation_b is (out of order|not aligned)"),
        (
            shuffle_sides(PAIRS.assign(system_a="x", system_b="y")).pipe(
                lambda pairs: pairs.assign(translation_b=shift_lines(pairs["translation_b"], 30))
            ),
            "the column translation_b is shifted",
        ),
        (
            PAIRS.loc[PAIRS.index.repeat(4)].pipe(
                lambda pairs: pairs.assign(translation_b=shift_lines(pairs["translation_b"], 9))
            ),
            "the column translation_b is shifted",
        ),
    ],
)
def test_table_defect_is_rejected_as_check_reports_it(table, expected):
    with pytest.raises(InputError, match=expected):
        nodeele.feature_table(table)
    assert re.search(expected, get_check_warnings(table))


def test_reference_copy_is_accepted_with_no_reference():
    table = PAIRS.assign(translation_a=REFERENCE)
    assert len(nodeele.feature_table(table, no_reference=True)) == 80


def test_copy_in_small_part_of_table_is_counted():
    table = to_scored_table(PAIRS)
    copies = table[:40:2].assign(system="edit", translation=table["reference"])
    with pytest.warns(InputWarning, match="by edit equals the reference in 20 of 20 rows"):
        nodeele.feature_table([table, copies])


def test_function_without_report_warns_of_allowed_mismatch():
    for function in (nodeele.feature_table, nodeele.load().predict, nodeele.sheet):
        with pytest.warns(InputWarning) as caught:
            function(SHIFTED, allow_input_mismatch=True)
        assert "translation_b is shifted" in str(caught[0].message)


@pytest.mark.parametrize("function", [nodeele.compare, run_logistic_cv])
def test_report_starts_with_allowed_mismatch_warning(function, write_file):
    path = write_file(shuffle_sides(SHIFTED.assign(system_a="<x>", system_b="y_1")))
    result = function(path, allow_input_mismatch=True)
    (warning,) = result.to_dict()["input_warnings"]
    assert "table.tsv, line 32: the translation by y_1 is shifted" in warning
    assert repr(result).startswith("Warning:")
    page, latex = result.to_html(), result.to_latex()
    assert page.index("table.tsv, line 32") < page.index("<h1>")
    assert latex.index(r"\textbf{Warning:} table.tsv, line 32") < latex.index(r"\begin")
    assert str(path.parent) not in page + latex


def test_model_language_pair_is_checked_where_none_is_given():
    judge = nodeele.load(GREEK_MODEL)
    expected = r"is in German \(de\), but no language pair is given, and the model's is en-el"
    with pytest.raises(InputError, match=expected):
        nodeele.compare(SOURCE, REFERENCE, OUTPUTS, judge=judge)
    with pytest.raises(InputError, match=expected):
        judge.predict(PAIRS.drop(columns="lp"))


def test_escaped_output_is_judged_as_decoded_and_matches_its_sheet():
    reference = [f"{line} Wie geht's?" for line in REFERENCE]
    plain = {name: [f"{line} Wie geht's?" for line in lines] for name, lines in OUTPUTS.items()}
    escaped = plain | {"good": [line.replace("'", "&#39;") for line in plain["good"]]}
    with pytest.warns(InputWarning, match="judged as decoded"):
        sheet = fill_sheet(nodeele.sheet(SOURCE, reference, escaped, size=30), plain, "good")
    expected = nodeele.compare(SOURCE, reference, plain, judged=sheet).to_dict()
    escaped_sheet = sheet.replace(dict(zip(plain["good"], escaped["good"], strict=True)))
    for judged in (sheet, escaped_sheet):
        result = nodeele.compare(SOURCE, reference, escaped, judged=judged).to_dict()
        assert result["comparisons"] == expected["comparisons"]
        assert result["input_warnings"][0].endswith("from this one on: 80.")


def test_predict_accepts_corpus_pairs_frame():
    table = PAIRS.assign(reference_2=[""] * 79 + ["Noch eine Referenz."])
    corpus, judge = nodeele.read_corpus(table), nodeele.load()
    expected = judge.predict(corpus)["p_nodeele"].tolist()
    assert judge.predict(corpus.pairs)["p_nodeele"].tolist() == expected


def test_empty_corpus_is_rejected():
    corpus = nodeele.read_corpus(PAIRS)
    empty = corpus.select_pairs(corpus.pairs["genre"] == "absent")
    for function in (
        nodeele.feature_table,
        nodeele.load().predict,
        nodeele.compare,
        run_logistic_cv,
    ):
        with pytest.raises(InputError, match="The corpus has no pairs"):
            function(empty)


def test_estimator_object_as_model_is_rejected():
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.linear_model import LogisticRegression

    for models in ([LogisticRegression()], LogisticRegression(), RandomForestClassifier()):
        with pytest.raises(InputError, match=r"`models` must contain strings, not \w+.* logistic"):
            nodeele.cross_validate(PAIRS, models=models)


def test_public_tables_and_llm_outputs_pass_validation(data_directory):
    from nodeele.corpus.validation.checks import ValidationOptions, validate_corpus

    for name in ("ted-mqm.zh-en", "bio-mqm.en-fr"):
        corpus = nodeele.read_corpus(data_directory / f"data/scored/{name}.tsv.gz")
        assert len(validate_corpus(corpus, ValidationOptions())) == 1
    directory = data_directory / "data/outputs/en-de-llm"
    outputs = [directory / "Gemini-1.5-Pro.txt", directory / "ONLINE-B.txt"]
    inputs = directory / "en-de.txt", directory / "en-de.refA.txt", outputs
    assert len(nodeele.sheet(*inputs, language_pair="en-de")) == 100
