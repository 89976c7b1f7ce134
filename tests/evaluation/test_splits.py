import numpy as np
import pandas as pd
import pytest

from nodeele import InputError, read_corpus
from nodeele.evaluation.splits import create_split
from nodeele.options import CrossValidationOptions
from support import build_examples, make_pairs_table, make_scored_table


def split_table(table, **options):
    """Return the split of `table`, and the training and test pairs of each fold."""
    corpus = read_corpus(table)
    split = create_split(corpus, build_examples(table), CrossValidationOptions(**options))
    assert (sum(fold.test_mask for fold in split.folds) == 1).all()
    folds = [(corpus.pairs[f.training_mask], corpus.pairs[f.test_mask]) for f in split.folds]
    assert not any(has_overlap(fold, "source") for fold in folds)
    return split, folds


def has_overlap(fold, *columns):
    training, test = (set(map(tuple, pairs[list(columns)].to_numpy())) for pairs in fold)
    return bool(training & test)


@pytest.mark.parametrize("seed", range(3))
def test_document_split_excludes_sources_shared_between_documents(seed):
    table = make_pairs_table()
    table.loc[table["seg_id"] == "0", "source"] = "Thank you."
    split, folds = split_table(table, seed=seed)
    assert split.description == "10 folds by document"
    assert not any(has_overlap(fold, "doc_id") for fold in folds)
    assert [(len(training), len(test)) for training, test in folds] == [(81, 12)] * 10


def test_document_split_excludes_sources_shared_between_language_pairs():
    table = make_pairs_table(60)
    french = table.assign(lp="en-fr", doc_id=table["doc_id"] + "fr")
    _, folds = split_table(pd.concat([table, french], ignore_index=True))
    assert len(folds) == 10


def test_seed_determines_fold_assignment():
    masks = [split_table(make_pairs_table(), seed=seed)[0].folds[0].test_mask for seed in (0, 0, 1)]
    assert np.array_equal(masks[0], masks[1])
    assert not np.array_equal(masks[0], masks[2])


@pytest.mark.parametrize(
    ("table", "description", "note"),
    [
        (make_pairs_table(segments_per_document=40), "10 folds by source", "fewer documents (3)"),
        (make_pairs_table().drop(columns="doc_id"), "10 folds by source", "no doc_id"),
        (
            make_pairs_table().replace({"doc_id": {"d0": ""}}),
            "10 folds by document",
            "one by one: 4",
        ),
        (make_scored_table(4), "4 folds by source", "Only 4 sources"),
    ],
)
def test_document_split_falls_back_to_sources(table, description, note):
    split, _ = split_table(table)
    assert split.description == description
    assert note in " ".join(split.notes)


def test_split_qualifies_reused_document_ids_by_genre():
    table = make_pairs_table(48).assign(doc_id=np.arange(48) // 8)
    split, folds = split_table(table)
    assert split.description == "10 folds by document"
    assert "taken for another document" in split.notes[0]
    assert not any(has_overlap(fold, "genre", "doc_id") for fold in folds)
    assert [len(training) for training, _ in split_table(table, split="genre")[1]] == [24, 24]


def test_genre_split_excludes_document_that_spans_two_genres():
    table = make_pairs_table()
    table.loc[0, "genre"] = "medical"
    _, folds = split_table(table, split="genre")
    assert not any(has_overlap(fold, "genre") or has_overlap(fold, "doc_id") for fold in folds)


def test_per_genre_folds_contain_one_genre():
    _, folds = split_table(make_pairs_table(), per_genre=True)
    assert [len({*training["genre"], *test["genre"]}) for training, test in folds] == [1] * 20


def test_system_split_holds_out_system_and_documents():
    _, folds = split_table(make_scored_table(), split="system")
    assert len(folds) == 4 * 3
    for training, test in folds:
        (held_out,) = {"s0", "s1", "s2", "s3"} - {*training["system_a"], *training["system_b"]}
        assert ((test["system_a"] == held_out) | (test["system_b"] == held_out)).all()
        assert not has_overlap((training, test), "doc_id")


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (make_pairs_table(20), {"split": "system"}, "3 systems.* not 2 and 0"),
        (make_pairs_table(20).assign(genre="x"), {"split": "genre"}, "2 genres, not 1"),
        (make_pairs_table(20).assign(genre=""), {"per_genre": True}, "genre column"),
        (make_pairs_table(5), {"per_genre": True}, "Genre medical.*2 different sources"),
        (make_pairs_table(20), {"folds": 1}, "at least 2"),
    ],
)
def test_infeasible_split_raises_input_error(table, options, message):
    with pytest.raises(InputError, match=message):
        split_table(table, **options)
