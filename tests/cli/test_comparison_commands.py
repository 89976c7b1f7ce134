"""`compare` and `sheet` on the command line."""

import json

import pandas as pd
import pytest

import nodeele
from support import fill_sheet, make_pairs_table, make_system_outputs

SOURCES, REFERENCES, OUTPUTS = make_system_outputs()
LINE_FILES = "-s src -r ref -t north south"


@pytest.fixture
def run_on_line_files(run_cli, write_file, tmp_path, monkeypatch):
    for name, lines in {"src": SOURCES, "ref": REFERENCES, **OUTPUTS}.items():
        write_file("\n".join(lines) + "\n", name)
    monkeypatch.chdir(tmp_path)
    return lambda line: run_cli(*line.split())


def test_compare_writes_output_files_and_only_json_to_stdout(run_on_line_files, tmp_path):
    outputs = "--json - --segments s.xlsx --flags f.csv --html c.html"
    status, stdout, stderr = run_on_line_files(f"compare {LINE_FILES} -l en-fi {outputs}")
    expected = nodeele.compare(SOURCES, REFERENCES, OUTPUTS, language_pair="en-fi")
    assert (status, json.loads(stdout)) == (0, expected.to_dict())
    assert "Negation is not checked in fi" in stderr
    assert (
        pd.read_excel("s.xlsx", engine="openpyxl")["winner"].tolist()
        == expected.segments["winner"].tolist()
    )
    assert list(pd.read_csv("f.csv"))[:3] == ["system", "flag", "segment"]
    assert "the chance that human raters would agree is" in (tmp_path / "c.html").read_text()


@pytest.mark.parametrize(
    ("order", "expected_status"),
    [("north south", 1), ("south north", 0), ("north north", 0), ("north ref south", 1)],
)
def test_fail_if_worse_exits_1_only_if_a_later_system_loses(
    run_on_line_files, order, expected_status
):
    line = f"compare -s src -r ref -t {order} --allow-input-mismatch"
    status, stdout, stderr = run_on_line_files(f"{line} --fail-if-worse")
    assert (status, "first system, north: south." in stderr) == (
        expected_status,
        bool(expected_status),
    )
    assert run_on_line_files(line)[:2] == (0, stdout)


def test_completed_sheet_determines_the_compare_verdict(run_on_line_files):
    assert run_on_line_files(f"sheet {LINE_FILES} -n 25 -o s.csv")[0] == 0
    fill_sheet(pd.read_csv("s.csv"), OUTPUTS, "south").to_csv("done.csv", sep=";", index=False)
    status, stdout, _ = run_on_line_files(f"compare {LINE_FILES} --judged done.csv --fail-if-worse")
    assert (status, stdout.startswith("Humans prefer south to north")) == (0, True)


def test_judge_flag_selects_a_name_and_model_flag_a_directory(run_on_line_files):
    nodeele.load().save("chrf")

    def get_judge_signature(flags):
        report = json.loads(run_on_line_files(f"compare {LINE_FILES} {flags} --json -")[1])
        return report["signature"]["judge"]

    built_in_signature = get_judge_signature("")
    assert get_judge_signature("--judge built-in") == built_in_signature
    assert get_judge_signature("--model chrf") == built_in_signature
    assert get_judge_signature("--judge chrf").startswith("chrf")


def test_compare_rejects_a_judge_object_without_the_protocol():
    with pytest.raises(nodeele.InputError, match="lacks required attributes: needs_reference"):
        nodeele.compare(SOURCES, REFERENCES, OUTPUTS, judge=object())


def test_predict_defaults_to_the_built_in_judge(run_on_line_files, write_file):
    write_file(make_pairs_table(5))
    status, stdout, stderr = run_on_line_files("predict table.tsv -o -")
    assert (status, len(stdout.splitlines()), stderr) == (0, 6, "")


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("compare", "Missing required options: -s, -r, -t"),
        ("compare -s src -r ref -t north", "2 to 200 systems, not 1"),
        ("compare -s src ref -t north south", "ref is invalid with -s, -r or -t"),
        (f"compare {LINE_FILES} --docs two", "two has 2"),
        (f"compare {LINE_FILES} --json north", "also an input"),
        (f"compare {LINE_FILES} --glossary two --flags two", "also an input"),
        (f"compare {LINE_FILES} --judged two", "no header"),
        (f"compare {LINE_FILES} --model .", "is not a model"),
        (f"compare {LINE_FILES} --judge chrf bleu", "exactly 1 judge, not 2: chrf, bleu"),
        (f"compare {LINE_FILES} --judge chrF++", "not 'chrF++'"),
        (f"compare {LINE_FILES} --judge chrf --model m", "not both"),
        (f"compare {LINE_FILES} --judge chrf --encoder default", "--encoder is invalid with"),
        (f"compare {LINE_FILES} --metrics blue", "'blue'"),
        (f"compare {LINE_FILES} -l greek", "not a language pair"),
        (f"compare {LINE_FILES} --systems north", "from a table"),
        ("compare north south", "no header"),
        ("compare -s two -r blank -t two two", "references are empty"),
        (f"sheet {LINE_FILES} north -o s.xlsx", "requires 2 systems, not 3"),
        (f"sheet {LINE_FILES} -n 0 -o s.xlsx", "at least 1"),
        (f"sheet {LINE_FILES} -o s.ods", "not supported"),
        (f"sheet {LINE_FILES} -o two", "not overwritten"),
    ],
)
def test_invalid_input_exits_2_with_one_line_and_no_output_file(
    run_on_line_files, write_file, tmp_path, line, expected_message
):
    write_file("a\nb\n", "two")
    write_file("\n \n", "blank")
    original_contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, stdout, stderr = run_on_line_files(line)
    assert (status, stdout, stderr.count("\n"), expected_message in stderr) == (2, "", 1, True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == original_contents
