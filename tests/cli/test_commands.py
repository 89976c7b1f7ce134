"""`features`, `cv`, `train`, `predict` and `demo` on the command line."""

import json

import pandas as pd
import pytest

import nodeele
from support import make_pairs_table, make_scored_table

FAST_CV_OPTIONS = ["--models", "logistic", "--folds", "3"]


def test_cv_writes_output_files_and_only_json_to_stdout(run_cli, write_file, tmp_path):
    options = ["--systems", "s0", "s2", "--genre", "legal", "--html", tmp_path / "new" / "r.html"]
    outputs = ["--json", "-", "--predictions", tmp_path / "p.tsv"]
    status, stdout, _ = run_cli(
        "cv", write_file(make_scored_table()), *FAST_CV_OPTIONS, *options, *outputs
    )
    expected = nodeele.cross_validate(
        make_scored_table(), 3, models=["logistic"], systems=["s0", "s2"], genre="legal"
    )
    assert (status, json.loads(stdout)["models"]) == (0, expected.to_dict()["models"])
    written = pd.read_csv(tmp_path / "p.tsv", sep="\t")
    assert {"lp", "doc_id", "seg_id", "system_a", "system_b", "label", "fold"} < set(written)
    assert written["p_logistic"].equals(expected.predictions["p_logistic"])
    assert "agrees with the humans" in (tmp_path / "new" / "r.html").read_text()


def test_features_writes_one_row_per_pair(run_cli, write_file, tmp_path):
    path = write_file(make_scored_table(3, 3).drop(columns="human_score"))
    assert run_cli("features", path, "--features", "paper", "-o", tmp_path / "f.csv")[0] == 0
    written = pd.read_csv(tmp_path / "f.csv")
    assert len(written) == 9
    assert {"source_words", "bleu_a", "bleu_b"} < set(written)
    assert "chrf_a" not in written


def test_features_applies_encoding_labels_and_language_pair(run_cli, write_file):
    table = make_pairs_table(2).drop(columns="lp").assign(label=["é", "x"])
    options = ["--encoding", "latin-1", "--labels", "a=x,b=é", "-l", "en_FR", "-o", "-"]
    _, stdout, stderr = run_cli("features", write_file(table, encoding="latin-1"), *options)
    assert [line.split("\t")[0:7:6] for line in stdout.splitlines()[1:]] == [
        ["en-fr", "b"],
        ["en-fr", "a"],
    ]
    assert "x: A is better" in " ".join(stderr.split())


def test_reversed_judgments_require_a_direction_option(run_cli, write_file, tmp_path):
    penalties = write_file(
        make_scored_table().assign(human_score=lambda table: -table["human_score"])
    )
    labels = write_file(make_pairs_table(40).replace({"label": {"a": "0", "b": "1"}}), "labels.tsv")
    for argv in (["cv", penalties], ["cv", labels], ["train", penalties, "-o", tmp_path / "m"]):
        status, _, stderr = run_cli(*argv)
        assert (status, "--lower-is-better" in stderr, "--labels" in stderr) == (2, True, True)

    def is_chrf_above_chance(*options):
        report = json.loads(run_cli("cv", *options, *FAST_CV_OPTIONS, "--json", "-")[1])
        return report["models"]["chrf"]["accuracy"] > 0.5

    assert is_chrf_above_chance(penalties, "--lower-is-better")
    assert is_chrf_above_chance(labels, "--labels", "a=0,b=1")
    assert not is_chrf_above_chance(penalties, "--higher-is-better")


def test_predict_warns_about_an_untrained_language_pair_on_stderr(
    run_cli, write_file, judge, tmp_path
):
    judge.save(tmp_path / "m")
    table = write_file(make_pairs_table(5).assign(lp="en-fr"))
    status, stdout, stderr = run_cli("predict", table, "--model", tmp_path / "m", "-o", "-")
    assert (status, len(stdout.splitlines())) == (0, 6)
    assert stderr == "The model learned from en-de, and may judge en-fr less well.\n"


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("cv absent.tsv", "Cannot read absent.tsv"),
        ("cv table.tsv --models svn", "not 'svn'"),
        ("cv table.tsv --seed -1", "--seed"),
        ("cv absent.tsv --smote maybe", "--smote takes auto, on, off, both, not 'maybe'"),
        ("train absent.tsv --smote both -o m", "--smote takes auto, on, off, not 'both'"),
        ("cv table.tsv --folds 1", "--folds must be at least 2, not 1"),
        ("cv table.tsv --genre poetry", "legal, medical"),
        ("cv table.tsv --encoding klingon", "not a known encoding"),
        ("cv table.tsv --split genre --per-genre", "--per-genre"),
        ("cv table.tsv --predictions ./table.tsv", "also an input"),
        ("cv table.tsv --json r --html r", "Two outputs"),
        ("cv table.tsv --json .", "is a directory"),
        ("cv table.tsv --predictions p.ods", "not supported"),
        ("features table.tsv -o table.tsv/f.tsv", "not a directory"),
        ("train table.tsv -o table.tsv", "is a file"),
        ("train absent.tsv -o ..", "is not a model"),
        ("predict table.tsv --model m -o m/network.onnx", "also an input"),
        ("cv table.tsv --lower-is-better --higher-is-better", "not both"),
        ("predict table.tsv --model . -o p.tsv", "is not a model"),
    ],
)
def test_invalid_input_exits_2_with_one_line_and_no_output_file(
    run_cli, write_file, tmp_path, monkeypatch, command, expected_message
):
    original_content = write_file(make_pairs_table(20)).read_bytes()
    monkeypatch.chdir(tmp_path)
    status, stdout, stderr = run_cli(*command.split())
    assert (status, stdout, stderr.count("\n")) == (2, "", 1)
    assert expected_message in stderr
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [original_content]


@pytest.mark.parametrize("name", ["judged.tsv", "source.txt", "predictions.tsv", "sheet.xlsx"])
def test_demo_does_not_overwrite_user_files(run_cli, write_file, tmp_path, name):
    path = write_file("user content", name)
    status, _, stderr = run_cli("demo", "-o", tmp_path)
    assert (status, name in stderr, path.read_text()) == (2, True, "user content")
