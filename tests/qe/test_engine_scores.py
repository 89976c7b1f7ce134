import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from openpyxl import load_workbook

from nodeele import InputError, qe_evaluate, qe_score
from nodeele.corpus.formats.writer import write_table
from support import make_pairs_table, make_scored_table


def write_marian_log(write_file, texts, name="log"):
    """Write a Marian log in which each segment's TP is the negative of its index."""
    return write_file(
        "".join(f"{t} ||| WordScores= -{n} -{n}\n" for n, t in enumerate(texts)), name
    )


def test_logs_are_joined_to_their_systems_rows(write_file, run_cli, tmp_path):
    table = make_scored_table(5, system_count=3)
    files = {
        s: write_marian_log(write_file, rows["translation"], f"lr={s}")
        for s, rows in table.groupby("system")
    }
    # A second rating of a translation is not another segment.
    table = pd.concat([table, table.tail(3)])
    entries = f"S0={files['s0']}", f"s2={files['s2']}"
    status, _, stderr = run_cli(
        "qe", "score", write_file(table), "--logprobs", *entries, "-o", tmp_path / "o"
    )
    actual = pd.read_csv(tmp_path / "o", sep="\t")
    assert status == 0 and "no new scores: s1" in stderr and "not comparable" in stderr
    assert list(actual) == [*table, "qe_tp", "qe_sent_std"]
    expected = [value for n in (0, 1, 2, 3, 4, 4) for value in (-n, np.nan, -n)]
    np.testing.assert_equal(actual["qe_tp"].tolist(), expected)


@pytest.mark.filterwarnings("ignore::nodeele.InputWarning")
def test_log_is_joined_by_system_on_both_pair_sides(write_file):
    table = make_pairs_table(3)
    north = write_marian_log(write_file, table["translation_a"])
    for column in ("system", "translation"):
        sides = [f"{column}_a", f"{column}_b"]
        table.loc[1, sides] = table.loc[1, sides[::-1]].to_numpy()
    actual = qe_score(table, logprobs={"north": north})[["qe_tp_a", "qe_tp_b"]].to_numpy()
    np.testing.assert_equal(actual, [[0, np.nan], [np.nan, -1], [-2, np.nan]])
    unnamed = make_pairs_table(3).drop(columns=["system_a", "system_b"])
    assert qe_score(unnamed, logprobs={"A": north})["qe_tp_a"].tolist() == [0, -1, -2]


def test_log_that_mismatches_the_table_is_rejected(write_file):
    table = make_scored_table(5, system_count=2)
    texts = table["translation"][::2].tolist()
    for logprobs, message in [
        (
            {"s0": write_marian_log(write_file, texts[:4], "short")},
            "has 4 segments, but the table has 5 by s0",
        ),
        (
            {"s0": write_marian_log(write_file, texts[::-1], "reversed")},
            "are at .*reversed, line 5, and not at .*reversed, line 1",
        ),
        ({"s9": write_marian_log(write_file, texts)}, "no system 's9'"),
        (write_marian_log(write_file, texts), "Each file requires a system name"),
    ]:
        with pytest.raises(InputError, match=message):
            qe_score(table, logprobs=logprobs)


@pytest.mark.filterwarnings("ignore::nodeele.InputWarning")
def test_log_of_all_segments_is_joined_only_if_their_order_is_known(write_file):
    table = make_scored_table(6, system_count=3).assign(seg_id=np.repeat(range(6), 3), doc_id="")
    table = table.drop([6, 13]).sort_values("system", kind="stable")
    log = {"s1": write_file("".join(f"-{n} -{n}\n" for n in range(6)), "log")}
    actual = qe_score(table, logprobs=log).query("system == 's1'")
    assert actual["qe_tp"].tolist() == [0, -1, -2, -3, -5]
    with pytest.raises(InputError, match="has 6 segments, but the table has 5"):
        qe_score(table.query("system != 's2'"), logprobs=log)
    with pytest.raises(InputError, match="not sorted by seg_id"):
        qe_score(table.query("system == 's2'")[::-1], logprobs=log["s1"])


@pytest.mark.filterwarnings("ignore::nodeele.InputWarning")
def test_logs_are_joined_incrementally_by_position_or_for_one_split(write_file):
    table = make_scored_table(3, system_count=2).assign(split=["dev"] * 2 + ["test"] * 4)
    logs = {"s0": [[-1, -1]] * 3, "s1": [[-2, -2], [-3, -3], [-4, -4]]}
    expected = [-1, -2, -1, -3, -1, -4]
    partly_scored = qe_score(table, logprobs={"s0": logs["s0"]})
    assert qe_score(partly_scored, logprobs={"s1": logs["s1"]})["qe_tp"].tolist() == expected
    assert qe_score(table, logprobs=logs, split="test")["qe_tp"].tolist() == expected[2:]
    outputs = [write_file("a\nb\nc\n", f"{name}.txt") for name in logs]
    files = {
        name: write_file("\n".join(map(str, lists)), f"{name}.log") for name, lists in logs.items()
    }
    for logprobs in (files, list(files.values())):
        assert qe_score(list("xyz"), outputs, logprobs=logprobs)["qe_tp"].tolist() == expected


@pytest.mark.parametrize("suffix", ["jsonl", "xlsx"])
def test_output_table_preserves_cell_types(run_cli, write_file, tmp_path, suffix):
    row = {"source": "1", "translation": "007", "id": 7, "weight": 0.25, "ok": True, "none": None}
    row |= {"logprobs": "-1 -3"} | ({"more": {"a": [1]}} if suffix == "jsonl" else {})
    input_path, output = tmp_path / f"in.{suffix}", tmp_path / f"out.{suffix}"
    write_table(pd.DataFrame([row]), input_path)

    def read_first_row():
        if suffix == "jsonl":
            return json.loads(output.read_text())
        return dict(zip(*load_workbook(output).active.values, strict=True))

    run_cli("qe", "score", input_path, "-o", output)
    assert read_first_row() == row | {"qe_tp": -2, "qe_sent_std": 1}
    run_cli("qe", "score", write_file(pd.DataFrame([row | {"human_score": -0.5}])), "-o", output)
    assert (read_first_row()["human_score"], read_first_row()["translation"]) == (-0.5, "007")


def test_logprob_scoring_imports_no_torch_tensorflow_or_sklearn(write_file):
    program = "import sys, nodeele; nodeele.qe_score(logprobs=sys.argv[1]); print(*sys.modules)"
    process = subprocess.run(
        [sys.executable, "-c", program, write_file("-1 -2")], capture_output=True
    )
    modules = set(process.stdout.decode().split())
    assert "pandas" in modules and not {"torch", "tensorflow", "sklearn"} & modules


@pytest.mark.parametrize(
    ("pair", "tp", "sent_std"),
    [
        ("si-en", 0.444, -0.4210),
        ("et-en", 0.4865, -0.4713),
        ("en-de", 0.2084, -0.2642),
        ("en-zh", 0.2570, -0.3013),
    ],
)
def test_mlqe_logs_reproduce_the_published_correlations(mlqe_directory, pair, tp, sent_std):
    file_id = pair.replace("-", "")
    table = mlqe_directory / pair / f"test20.{file_id}.df.short.tsv"
    scored = qe_score(
        table, logprobs=mlqe_directory / pair / "word-probas" / f"word_probas.test20.{file_id}"
    )
    assert len(scored) == 1000
    assert qe_evaluate(scored).to_frame()["r"].tolist() == pytest.approx([tp, sent_std], abs=0.001)
    with pytest.raises(InputError, match="do not correlate"):
        qe_score(
            table, logprobs=mlqe_directory / pair / "word-probas" / f"word_probas.dev.{file_id}"
        )
