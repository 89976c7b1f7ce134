import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import nodeele
from nodeele import InputWarning
from support import compute_accuracy, make_pairs_table, make_scored_table

TABLE = make_pairs_table(30, seed=1)


def test_predict_preserves_row_order_and_cell_values(judge):
    table = pd.concat([TABLE[::-1], TABLE[:2]], ignore_index=True).assign(Comment=" see\u00a0me ")
    table.loc[0, "label"] = "perhaps"
    table.loc[1, "translation_b"] = table.loc[1, "translation_a"]
    predictions = judge.predict(table)
    assert list(predictions.columns) == [*table.columns, "p_nodeele", "winner"]
    assert predictions[table.columns].to_numpy().tolist() == table.to_numpy().tolist()
    assert predictions.loc[1, ["p_nodeele", "winner"]].tolist() == [0.5, "tie"]
    assert compute_accuracy(predictions[2:]) > 0.9


def test_predict_preserves_the_dataframe_index_and_dtypes(judge):
    table = TABLE[TABLE["genre"] == "medical"][::-1].assign(seg_id=7)
    assert judge.predict(table)[table.columns].equals(table)


def test_predict_returns_a_row_for_each_duplicate_segment(judge):
    table = make_scored_table(1, 2).drop(columns="human_score")
    predictions = judge.predict(pd.concat([table.assign(ticket="T1"), table.assign(ticket="T2")]))
    assert (predictions["ticket_a"] + predictions["ticket_b"]).tolist() == ["T1T1", "T2T2"]


def test_predict_accepts_absent_or_partial_labels(judge):
    expected = judge.predict(TABLE)["p_nodeele"]
    for table in (TABLE.drop(columns="label"), TABLE.assign(label=["a", ""] * 15)):
        assert judge.predict(nodeele.read_corpus(table))["p_nodeele"].equals(expected)


def test_predict_renames_input_columns_that_collide_with_its_output(judge):
    predictions = judge.predict(TABLE.assign(winner="new", input_winner="old"))
    assert predictions.loc[0, ["input_input_winner", "input_winner"]].tolist() == ["new", "old"]


def test_predict_returns_a_row_for_each_system_pair_of_a_scored_table(judge):
    table = make_scored_table(2, 3).drop(columns="human_score")
    with pytest.warns(InputWarning, match="in no pair: 1"):
        predictions = judge.predict(table[:4])
    assert (predictions["system_a"] + predictions["system_b"]).tolist() == ["s0s1", "s0s2", "s1s2"]
    assert predictions["translation_b"].tolist() == table["translation"][[1, 2, 2]].tolist()


def test_missing_language_pair_defaults_to_that_of_the_model(judge):
    with pytest.warns(InputWarning, match="taken for the model's, en-de"):
        predictions = judge.predict(TABLE.drop(columns="lp"))
    assert predictions["p_nodeele"].equals(judge.predict(TABLE)["p_nodeele"])


def test_unseen_language_pair_emits_a_warning(judge):
    with pytest.warns(InputWarning, match="learned from en-de, and may judge en-el"):
        judge.predict(TABLE.assign(lp="en-el"))


@pytest.mark.filterwarnings("ignore::nodeele.InputWarning")
@pytest.mark.parametrize(("version", "is_tied_in_predict"), [("0.5.0", False), ("0.6.0", True)])
def test_spacing_rule_exempts_only_predict_with_an_old_model(version, is_tied_in_predict, tmp_path):
    directory = shutil.copytree(Path(__file__).parent / "saved/format-1", tmp_path / "model")
    manifest = json.loads((directory / "manifest.json").read_text())
    manifest["provenance"]["signature"]["version"] = version
    (directory / "manifest.json").write_text(json.dumps(manifest))
    judge, texts = nodeele.load(directory), TABLE["translation_a"]
    table = TABLE.assign(translation_a=texts + ".", translation_b=texts + " .")
    assert (judge.predict(table)["p_nodeele"] == 0.5).all() == is_tied_in_predict
    assert (nodeele.compare(table, judge=judge).segments["p_nodeele"] == 0.5).all()
