import pytest

import nodeele
from nodeele import InputError
from support import make_pairs_table, make_scored_table, run_logistic_cv


def test_comet_scored_table_pairs_translations_by_source(write_file):
    rows = "s,one,r,0.5\ns,two,r,0.25\ns,two,r,1\ns,three,r,0\ns,four,other,0\nt,five,r,1\n"
    corpus = nodeele.read_corpus(write_file("src,mt,ref,score\n" + rows, "t.csv"))
    actual = corpus.pairs[["translation_a", "translation_b", "label"]].to_numpy().tolist()
    assert actual == [["one", "two", "b"], ["one", "three", "a"], ["two", "three", "a"]]
    assert corpus.unpaired_count == 2
    with pytest.raises(InputError, match="column system is missing or empty"):
        nodeele.compare(corpus)


def test_comet_ranking_table_does_not_leak_winning_side():
    table = make_pairs_table(60, a_win_rate=1)
    names = {"source": "src", "translation_a": "pos", "translation_b": "neg", "reference": "ref"}
    table = table[list(names)].rename(columns=names)
    assert set(nodeele.read_corpus(table).pairs["label"]) == {"a"}
    accuracy = run_logistic_cv(table, folds=3).to_frame()["accuracy"]
    assert (accuracy["usual_winner"], accuracy["logistic"] > 0.9) == (0.5, True)


@pytest.mark.parametrize(
    ("table", "names"),
    [
        (
            make_pairs_table(8),
            {
                "source": "src",
                "reference": "Ref",
                "translation_a": "mt1",
                "translation_b": "MT 2",
                "genre": "domain",
            },
        ),
        (
            make_scored_table(4),
            {
                "translation": "hyp",
                "system": "Engine",
                "human_score": "score",
                "doc_id": "document",
            },
        ),
    ],
)
def test_common_column_aliases_are_recognised(write_file, table, names):
    corpus = nodeele.read_corpus(write_file(table.rename(columns=names)))
    assert corpus.pairs.equals(nodeele.read_corpus(table).pairs)
    assert all(f"{alias} as {name}" in corpus.notes[0] for name, alias in names.items())


def test_columns_option_maps_names_and_overrides_aliases(write_file, judge):
    table = make_pairs_table(8)
    names = {
        "source": "Quelle",
        "reference": "Soll, geprüft",
        "translation_a": "DeepL",
        "label": "Urteil",
    }
    renamed = table.rename(columns=names).assign(label="x", src="y")
    path = write_file("Titel\n" + renamed.to_csv(sep=";", index=False), "t.csv")
    mapping_text = "source=quelle,reference=Soll, geprüft,DeepL=translation_a,label=Urteil"
    for columns in (names, mapping_text):
        assert nodeele.read_corpus(path, columns=columns).pairs.equals(
            nodeele.read_corpus(table).pairs
        )
    assert list(judge.predict(path, columns=names).columns[:-2]) == list(renamed.columns)


@pytest.mark.parametrize(
    ("change", "columns", "message"),
    [
        (
            {"translation": "mt", "genre": "hyp"},
            None,
            "no column translation.*columns.*translation=",
        ),
        ({}, "genre=Textsorte", "`columns` specifies 'Textsorte'"),
        ({}, "sauce=Quelle", "invalid entry sauce=Quelle"),
        ({}, "source", "invalid entry source="),
    ],
)
def test_ambiguous_or_invalid_column_mapping_is_rejected(change, columns, message):
    with pytest.raises(InputError, match=message):
        nodeele.read_corpus(make_scored_table(2).rename(columns=change), columns=columns)


def test_predicted_winner_column_is_not_read_as_label(judge):
    assert (
        nodeele.read_corpus(judge.predict(make_pairs_table(4).drop(columns="label"))).unjudged_count
        == 4
    )
