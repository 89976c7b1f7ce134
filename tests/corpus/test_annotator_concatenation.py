import numpy as np
import pandas as pd
import pytest

import nodeele
from nodeele import InputError
from nodeele.corpus.formats.writer import write_table
from support import make_pairs_table, make_scored_table, swap_sides

PAIRS = make_pairs_table(8).assign(logprobs_a="-1 -2", logprobs_b="-3 -4")
ANNA = PAIRS.assign(label=list("aaaabbbb"))
BEN = swap_sides(PAIRS.assign(label=list("aabbbbaa")))[::-1]
SCORES = make_scored_table(6, 2).assign(logprobs="-1 -2")


def summarise_corpus(tables, **options):
    corpus = nodeele.read_corpus(tables, **options)
    pairs = corpus.pairs.filter(regex="^(?!qe_|row_)").to_dict("records")
    return pairs, corpus.mediator, nodeele.check(corpus).to_dict()["agreement"]


@pytest.fixture
def workbook_factory(tmp_path):
    def write_files(**tables):
        for name, table in tables.items():
            write_table(table, tmp_path / f"{name}.xlsx")
        return [tmp_path / f"{name}.xlsx" for name in tables]

    return write_files


@pytest.fixture
def qe_scorer(run_cli, tmp_path):
    def run_qe_score(paths):
        assert run_cli("qe", "score", *paths, "-o", tmp_path / "scored.tsv")[0] == 0
        return tmp_path / "scored.tsv"

    return run_qe_score


@pytest.mark.parametrize(
    "ben",
    [
        BEN,
        BEN.drop(columns=["lp", "doc_id", "genre", "system_a", "system_b"]),
        BEN.rename(columns={"source": "SRC", "label": "Preference", "translation_a": "MT 1"}),
        BEN.assign(annotator="Benjamin"),
    ],
)
def test_qe_score_preserves_annotators_and_mediator(workbook_factory, qe_scorer, ben):
    paths = workbook_factory(anna=ANNA, ben=ben)
    mediator_sheet = nodeele.check(nodeele.read_corpus(paths)).disagreements()
    paths += workbook_factory(maria=mediator_sheet.assign(label=["b", "a", "b", ""]))
    scored_path = qe_scorer(paths)
    pairs, mediator, _ = actual = summarise_corpus(scored_path)
    assert actual == summarise_corpus(paths)
    assert (mediator, "".join(pair["label"][0] for pair in pairs)) == ("maria", "aababbbt")
    assert nodeele.read_corpus(scored_path).pairs["qe_tp_a"].eq(-1.5).all()


def test_scored_output_supports_named_mediator_and_additional_tables(workbook_factory, qe_scorer):
    paths = workbook_factory(anna=ANNA, ben=BEN, maria=PAIRS.assign(label="b"))
    expected = summarise_corpus(paths, mediator="maria")
    assert summarise_corpus(qe_scorer(paths), mediator="maria") == expected
    mediator_sheet = nodeele.check(nodeele.read_corpus(paths[:2])).disagreements().assign(label="b")
    paths[2:] = workbook_factory(maria=mediator_sheet)
    (other_path,) = workbook_factory(other=make_pairs_table(3, seed=7))
    expected = summarise_corpus([*paths, other_path])
    assert summarise_corpus([qe_scorer(paths), other_path]) == expected


def test_qe_score_preserves_worksheet_raters(tmp_path, qe_scorer):
    with pd.ExcelWriter(path := tmp_path / "raters.xlsx") as workbook:
        for name, scale in {"anna": 1, "ben": 100}.items():
            ratings = SCORES.assign(human_score=np.random.default_rng(scale).random(12) * scale)
            ratings.to_excel(workbook, sheet_name=name, index=False)
    expected = summarise_corpus(path, z_normalise=True)
    assert expected[2]["annotators"] == ["anna", "ben"]
    assert summarise_corpus(qe_scorer([path]), z_normalise=True) == expected


def test_qe_score_adds_no_annotator_column_for_disjoint_tables():
    assert list(nodeele.qe_score([ANNA[:4], ANNA[4:]])) == list(nodeele.qe_score(ANNA))


def test_qe_score_rejects_judged_tables_of_different_shapes():
    with pytest.raises(InputError, match=r"judgment schemas.* Score each file separately"):
        nodeele.qe_score([SCORES, ANNA])
