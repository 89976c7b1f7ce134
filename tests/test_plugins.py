"""An installed package adds a metric, a judge and a format through entry points."""

import json
import os
import subprocess
import sys

import pandas as pd
import pytest

import nodeele
from nodeele.corpus.formats import FORMATS
from nodeele.metrics import METRICS
from nodeele.models.judge import JUDGES
from support import get_first_comparison, make_pairs_table

PLUGIN_SOURCE = """
import pandas as pd

import nodeele


def compute_recall(translation, reference):
    reference_words = set(reference.split())
    return len(reference_words & set(translation.split())) / len(reference_words)


class WordRecall:
    name = "word_recall"
    higher_is_better = True
    needs_reference = True
    signature = "version:1"

    def score_translations(self, translations):
        rows = zip(translations["translation"], translations["references"])
        return nodeele.MetricScores([compute_recall(text, refs[0]) for text, refs in rows])


class ShorterJudge:
    needs_reference = False
    signature = "shorter-1"

    def predict_preferences(self, pairs):
        length_a = pairs["translation_a"].str.len()
        length_b = pairs["translation_b"].str.len()
        return nodeele.Preferences(length_b / (length_a + length_b))


PIPE_SEPARATED = nodeele.TableFormat(
    suffixes=(".psv",),
    read_tables=lambda path, options: pd.read_csv(path, sep="|", dtype=str, na_filter=False),
    write_table=lambda frame, file: frame.to_csv(file, sep="|", index=False),
)
"""
ENTRY_POINTS = """
[nodeele.metrics]
word_recall = example_plugin:WordRecall
[nodeele.judges]
shorter = example_plugin:ShorterJudge
[nodeele.formats]
psv = example_plugin:PIPE_SEPARATED
"""
BROKEN_ENTRY_POINTS = """
[nodeele.metrics]
broken_metric = broken_plugin:Metric
[nodeele.judges]
broken_judge = broken_plugin:Judge
[nodeele.formats]
broken_format = broken_plugin:FORMAT
"""
PAIR_COUNT, A_WIN_COUNT = 40, 30


def make_truncated_pairs():
    """Return pairs whose sides are the first 9 and the first 6 words of a 12-word reference.

    The word recalls are therefore 0.75 and 0.5. `label` prefers the longer side.
    """
    table = make_pairs_table(PAIR_COUNT)
    references = [[f"{word}{i}" for i, word in enumerate(r.split())] for r in table["reference"]]
    is_a_preferred = table.index < A_WIN_COUNT
    full, longer, shorter = (pd.Series(" ".join(r[:n]) for r in references) for n in (12, 9, 6))
    return table.assign(
        reference=full,
        translation_a=longer.where(is_a_preferred, shorter),
        translation_b=shorter.where(is_a_preferred, longer),
        label=["a" if is_a else "b" for is_a in is_a_preferred],
    )


PAIRS = make_truncated_pairs()
LENGTHS_A, LENGTHS_B = PAIRS["translation_a"].str.len(), PAIRS["translation_b"].str.len()
EXPECTED_PROBABILITIES = (LENGTHS_B / (LENGTHS_A + LENGTHS_B)).tolist()
EXPECTED_RECALLS = {"north": (30 * 0.75 + 10 * 0.5) / 40, "south": (30 * 0.5 + 10 * 0.75) / 40}


def install_package(directory, name, source, entry_points):
    dist_info = directory / f"{name}-1.0.dist-info"
    dist_info.mkdir(parents=True)
    (dist_info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (dist_info / "entry_points.txt").write_text(entry_points)
    (directory / f"{name}.py").write_text(source)


def clear_plugin_caches():
    for registry in (METRICS, JUDGES, FORMATS):
        vars(registry).pop("plugin_references", None)
    sys.modules.pop("example_plugin", None)


@pytest.fixture(autouse=True)
def site_directory(tmp_path, monkeypatch):
    """A directory on `sys.path` with a working package and one whose import fails."""
    directory = tmp_path / "site-packages"
    install_package(directory, "example_plugin", PLUGIN_SOURCE, ENTRY_POINTS)
    install_package(directory, "broken_plugin", "import absent_dependency", BROKEN_ENTRY_POINTS)
    monkeypatch.syspath_prepend(directory)
    monkeypatch.chdir(tmp_path)
    PAIRS.to_csv("pairs.psv", sep="|", index=False)
    clear_plugin_caches()
    yield directory
    clear_plugin_caches()


@pytest.fixture
def run_command(run_cli):
    """A function of a command line that asserts status 0 and returns stdout."""

    def run_successfully(command):
        status, stdout, stderr = run_cli(*command.split())
        assert status == 0, stderr
        return stdout

    return run_successfully


def assert_plugin_comparison(report):
    (result,) = report["comparisons"]
    assert (result["wins"], result["ties"], result["losses"]) == (10, 0, 30)
    # A plug-in has no evidence of human agreement, so a significant lead names no winner.
    assert (result["leading_side"], result["verdict"]) == ("b", "undecided")
    assert report["signature"]["judge"] == "shorter-1"
    recalls = {entry["system"]: entry["word_recall"] for entry in report["ranking"]}
    assert recalls == pytest.approx(EXPECTED_RECALLS)


def test_compare_command_uses_all_plugins_in_a_new_process(site_directory):
    command = "compare pairs.psv --judge shorter --metrics word_recall --json - --html c.html"
    search_path = os.pathsep.join([str(site_directory), *filter(None, sys.path)])
    process = subprocess.run(
        [sys.executable, "-m", "nodeele", *command.split(), "--segments", "segments.psv"],
        env=os.environ | {"PYTHONPATH": search_path},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert_plugin_comparison(json.loads(process.stdout))
    html = (site_directory.parent / "c.html").read_text()
    assert all(text in html for text in ("word_recall", "0.688", "0.562", "judge:shorter-1"))
    segments = pd.read_csv("segments.psv", sep="|")
    assert segments["p_nodeele"].tolist() == pytest.approx(EXPECTED_PROBABILITIES)


def test_compare_function_takes_a_judge_name_or_object():
    from example_plugin import ShorterJudge

    for judge in ("shorter", ["shorter"], ShorterJudge()):
        result = nodeele.compare("pairs.psv", judge=judge, metrics="word_recall")
        assert_plugin_comparison(result.to_dict())
    assert "0.688" in str(result)


def test_plugin_metric_serves_as_the_judge():
    result = get_first_comparison(nodeele.compare("pairs.psv", judge="word_recall"))
    assert (result["wins"], result["losses"]) == (30, 10)


def test_reference_free_plugin_judge_compares_lines_without_references():
    outputs = {"north": PAIRS["translation_a"], "south": PAIRS["translation_b"]}
    comparison = nodeele.compare(
        PAIRS["source"], None, outputs, judge="shorter", language_pair="en-de"
    )
    assert comparison.segments["p_nodeele"].tolist() == pytest.approx(EXPECTED_PROBABILITIES)
    assert "judge:shorter-1" in comparison.to_html()


def test_predict_uses_the_plugin_judge_and_format(run_command):
    run_command("predict pairs.psv --judge shorter -o predictions.psv")
    written = pd.read_csv("predictions.psv", sep="|")
    for table in (written, nodeele.predict("pairs.psv", judge="shorter")):
        assert table["p_nodeele"].tolist() == pytest.approx(EXPECTED_PROBABILITIES)
        assert table["winner"].tolist() == ["b"] * 30 + ["a"] * 10


def test_cv_evaluates_the_plugin_judge_and_metric(run_command):
    options = "--folds 2 --models logistic,shorter --metrics word_recall"
    report = json.loads(run_command(f"cv pairs.psv {options} --json - --html cv.html"))
    result = nodeele.cross_validate(
        "pairs.psv", 2, models=["logistic", "shorter"], metrics=["word_recall"]
    )
    assert report["models"] == result.to_dict()["models"]
    accuracies = result.to_frame()["accuracy"]
    assert (accuracies["word_recall"], accuracies["shorter"]) == (1, 0)
    # Calibration rescales the judge's probabilities, and preserves the preferred side.
    assert (result.predictions["p_shorter"] > 0.5).tolist() == [False] * 30 + [True] * 10


def test_broken_plugins_do_not_affect_commands_that_do_not_use_them(run_command, write_file):
    for column in ("source", "reference", "translation_a", "translation_b"):
        write_file("\n".join(PAIRS[column]) + "\n", f"{column}.txt")
    line_files = "-s source.txt -r reference.txt -t translation_a.txt translation_b.txt"
    assert "translation_a.txt" in run_command(f"compare {line_files} -l en-de")
    write_file(PAIRS, "pairs.txt")
    assert len(run_command("predict pairs.txt --judge chrf -o -").splitlines()) == PAIR_COUNT + 1


@pytest.mark.parametrize(
    ("command", "plugin_name"),
    [
        ("compare pairs.psv --judge broken_judge", "broken_judge"),
        ("compare pairs.psv --metrics broken_metric", "broken_metric"),
        ("predict pairs.psv --judge broken_metric -o -", "broken_metric"),
        ("cv pairs.psv --models broken_judge", "broken_judge"),
        ("cv pairs.psv --models logistic --metrics broken_metric", "broken_metric"),
        ("check pairs.broken", "broken_format"),
    ],
)
def test_broken_plugin_exits_2_with_its_name_and_cause(run_cli, write_file, command, plugin_name):
    write_file("not a table\n", "pairs.broken")
    status, stdout, stderr = run_cli(*command.split())
    assert (status, stdout, stderr.count("\n")) == (2, "", 1)
    assert f"Cannot load the plug-in {plugin_name!r}" in stderr
    assert "No module named 'absent_dependency'" in stderr
