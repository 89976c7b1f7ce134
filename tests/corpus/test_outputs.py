import pandas as pd
import pytest

from nodeele import InputError, InputWarning, compare, read_corpus, sheet
from nodeele.corpus import pairing
from nodeele.corpus.outputs import SystemOutputs
from support import make_pairs_table, make_scored_table, swap_sides


def build_view(table):
    return SystemOutputs.from_corpus(read_corpus(table))


def test_view_contains_only_segments_with_all_systems():
    table = make_scored_table(5, 3).drop(index=4)
    view = build_view(table)
    assert (len(view), view.segment_names.tolist()) == (4, ["d0:0", "d1:0", "d1:1", "d2:0"])
    assert view.translations.loc[1].tolist() == table["translation"].loc[6:8].tolist()
    assert "left out: 1" in " ".join(view.notes)
    narrowed = SystemOutputs.from_corpus(read_corpus(table).narrowed(["S2", "s0"]), ["S2", "s0"])
    assert (len(narrowed), narrowed.systems) == (5, ["s2", "s0"])


def test_view_of_pairs_table_handles_swapped_sides_and_repeated_rows():
    table = make_pairs_table(4)
    view = build_view(pd.concat([table[:3], swap_sides(table)]))
    assert view.translations["north"].tolist() == table["translation_a"].tolist()
    view = build_view(pd.concat([table, table]).drop(columns=["label", "system_a", "system_b"]))
    assert (len(view), view.systems) == (8, ["A", "B"])


def test_view_averages_external_scores_of_repeated_ratings():
    table = make_scored_table(1, 2)
    view = build_view(pd.concat([table, table[:1]]).assign(metric_x=[1, 5, 2]))
    assert view.scores["metric_x"].to_numpy().tolist() == [[1.5, 5]]


def test_unjudged_table_is_rejected_if_system_lacks_entire_genre():
    table = make_scored_table(8, 2).drop(columns="human_score")
    with pytest.raises(InputError, match=r"row 4: this segment has no row for s1\. .*: 4\."):
        compare(table[(table["genre"] == "legal") | (table["system"] == "s0")])


def test_unjudged_table_is_rejected_if_incomplete_source_differs_only_in_case():
    rows = [("Open", "x", "Öffnen"), ("Open", "y", "Offen"), ("open", "x", "offen")]
    table = pd.DataFrame(rows, columns=["source", "system", "translation"]).assign(reference="r")
    with pytest.raises(InputError, match="row 2: this segment has no row for y"):
        compare(table)


def make_table_with_unpaired_system(has_ratings):
    table = make_scored_table(8, 3)
    table.loc[table["system"] == "s2", "seg_id"] += "0"
    return table if has_ratings else table.drop(columns="human_score")


@pytest.mark.parametrize("operation", [compare, sheet])
@pytest.mark.parametrize("has_ratings", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"allow_input_mismatch": True}, {"systems": ["s0", "S2"]}, {"genre": "legal"}]
)
def test_system_without_shared_segment_is_rejected(operation, has_ratings, options):
    with pytest.raises(InputError, match="The rows of s2 share no segment"):
        operation(make_table_with_unpaired_system(has_ratings), **options)


def test_corpus_with_unpaired_system_is_rejected():
    with pytest.raises(InputError, match="The rows of s2 share no segment"):
        compare(read_corpus(make_table_with_unpaired_system(has_ratings=True)))


@pytest.mark.parametrize("has_ratings", [False, True])
def test_systems_option_excludes_system_without_shared_segment(has_ratings):
    table = make_table_with_unpaired_system(has_ratings)
    comparison = compare(table, systems=["s1", "s0"])
    assert (comparison.systems, comparison.to_dict()["segments"]) == (["s1", "s0"], 8)
    with pytest.warns(InputWarning, match="Only pairs between these systems are used: s0, s1"):
        assert len(sheet(table, systems=["s1", "s0"], size=3)) == 3


def test_requested_system_without_rows_in_genre_is_rejected():
    table = make_scored_table(8, 3)
    table = table[(table["system"] != "s2") | (table["genre"] == "medical")]
    with pytest.raises(InputError, match="no system 's2'"):
        compare(table, systems=["s0", "s1", "s2"], genre="legal")


@pytest.mark.parametrize("missing_count", [0, 2])
def test_incomplete_count_uses_ids_filled_from_another_table(missing_count):
    table = make_scored_table(8, 2)
    with_ids, without_ids = (table[table["system"] == name] for name in ("s0", "s1"))
    without_ids = without_ids.iloc[missing_count:].drop(columns=["doc_id", "seg_id"])
    view = build_view([with_ids, without_ids])
    assert (len(view), view.incomplete_count) == (8 - missing_count, missing_count)
    notes = [note for note in view.notes if "not every system" in note]
    expected = ["Segments that not every system has translated are left out: 2."]
    assert notes == (expected if missing_count else [])


@pytest.mark.parametrize("table", [make_scored_table(8, 3), make_pairs_table(8)])
def test_compare_does_not_derive_corpus_pairs(table, monkeypatch):
    monkeypatch.setattr(pairing, "_join_sides", lambda *_: pytest.fail("pairs were derived"))
    assert compare(table, genre="legal").to_dict()["segments"] == 4
