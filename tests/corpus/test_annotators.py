import krippendorff
import numpy as np
import openpyxl
import pandas as pd
import pytest
from sklearn.metrics import cohen_kappa_score

import nodeele
from nodeele import InputError
from nodeele.corpus.validation.checks import ValidationOptions, validate_corpus
from support import make_pairs_table, make_scored_table, run_logistic_cv, swap_sides

CODES = {"a": "a", "b": "b", "t": "tie", "-": ""}


def make_judged_table(**labels):
    """Return a pairs table from each annotator's string of label codes, one for each pair."""
    table = make_pairs_table(len(next(iter(labels.values()))))
    parts = (
        table.assign(annotator=n, label=[*map(CODES.get, values)]) for n, values in labels.items()
    )
    return pd.concat(parts, ignore_index=True)


def make_rated_table(**scores):
    table = make_scored_table(2, 2)
    return pd.concat(
        table.assign(annotator=name, human_score=values) for name, values in scores.items()
    )


def encode_labels(corpus):
    return "".join(label[:1] or "-" for label in corpus.pairs["label"])


def compute_agreement(*tables, **options):
    return nodeele.check(nodeele.read_corpus(*tables, **options)).to_dict()["agreement"]


TABLE = make_scored_table(system_count=2).assign(
    translation=lambda table: table["translation"] + " x"
)
RATINGS = np.random.default_rng(0).integers(1, 6, len(TABLE))
ROW_INDICES = np.arange(len(TABLE))


def make_mixed_scale_table(is_percent):
    return TABLE.assign(
        annotator=np.where(is_percent, "first", "second"),
        human_score=RATINGS * np.where(is_percent, 20, 1),
    )


def validate_table(tables, **options):
    return validate_corpus(nodeele.read_corpus(tables, **options), ValidationOptions())


def test_merge_uses_majority_label_and_ties_even_splits():
    corpus = nodeele.read_corpus(make_judged_table(anna="aaaab--", ben="aabb-b-", cleo="abt-t--"))
    assert (encode_labels(corpus), corpus.unjudged_count) == ("aatttb-", 7)
    assert "merged with it: 14" in " ".join(corpus.notes)


def test_mediator_overrides_only_disagreements():
    table = make_judged_table(anna="aaaa-", ben="abbb-", Max="bbt-a")
    assert encode_labels(nodeele.read_corpus(table, mediator="max")) == "abtta"
    actual = compute_agreement(table, mediator="Max")
    assert (actual["annotators"], actual["disagreements"], actual["settled"]) == (
        ["anna", "ben"],
        3,
        2,
    )
    with pytest.raises(InputError, match="Maks is not among the annotators: Max, anna, ben"):
        nodeele.read_corpus(table, mediator="Maks")


def test_file_per_annotator_is_invariant_to_order_sides_and_columns(write_file):
    table = make_judged_table(anna="aabtab", ben="abbtba")
    anna, ben = (part.drop(columns="annotator") for _, part in table.groupby("annotator"))
    ben = swap_sides(ben)[::-1].drop(columns=["doc_id", "system_a", "system_b"])
    files = write_file(anna, "anna.tsv"), write_file(ben.to_csv(index=False), "ben.csv")
    assert (
        encode_labels(nodeele.read_corpus(*files))
        == encode_labels(nodeele.read_corpus(table))
        == "atbttt"
    )
    assert compute_agreement(*files) == compute_agreement(table)
    reversed_corpus = nodeele.read_corpus(*files[::-1])
    assert (
        len(reversed_corpus),
        reversed_corpus.pairs["doc_id"].all(),
        len(reversed_corpus.systems),
    ) == (6, True, 2)


def test_scored_tables_merge_with_scored_and_pairs_tables():
    table = make_scored_table(8, 2)
    assert compute_agreement(table.drop(columns=["lp", "doc_id"]), table)["pairs"] == 8
    as_pairs = nodeele.read_corpus(table).pairs.drop(columns="references").assign(label="tie")
    actual = compute_agreement(table, as_pairs.assign(reference=table["reference"][::2].to_numpy()))
    assert (actual["pairs"], actual["disagreements"] > 0) == (8, True)


def test_unrelated_table_does_not_affect_merging():
    table = make_judged_table(anna="ab", ben="ab")
    repeated = pd.concat([table, table.assign(doc_id="again")])
    unrelated = make_pairs_table(1, seed=5)[
        ["source", "reference", "translation_a", "translation_b", "label"]
    ]
    assert (len(nodeele.read_corpus(repeated)), len(nodeele.read_corpus(repeated, unrelated))) == (
        4,
        5,
    )


def test_workbook_with_genre_worksheets_is_one_annotator(tmp_path):
    for name, values in make_judged_table(anna="a" * 8, ben="b" * 8, maria="a" * 8).groupby(
        "annotator"
    ):
        with pd.ExcelWriter(tmp_path / f"{name}.xlsx") as book:
            for genre, rows in values.drop(columns="annotator").groupby("genre"):
                rows.to_excel(book, sheet_name=genre, index=False)
    actual = compute_agreement(*tmp_path.glob("*.xlsx"), mediator="maria.xlsx")
    assert (actual["annotators"], actual["settled"]) == (["anna", "ben"], 8)


def test_disjoint_files_and_unnamed_duplicates_are_not_merged(write_file):
    table = make_pairs_table(8)
    assert compute_agreement(write_file(table[:4], "1.tsv"), write_file(table[4:], "2.tsv")) is None
    assert len(nodeele.read_corpus(pd.concat([table, table]))) == 16


def test_kappa_and_alpha_match_reference_implementations():
    rng = np.random.default_rng(0)
    truth = rng.choice(list("abt"), 200, p=[0.5, 0.3, 0.2])
    label_codes = {
        n: np.where(rng.random(200) < 0.6, truth, rng.choice(list("abt-"), 200)) for n in "xyz"
    }
    result = nodeele.check(make_judged_table(**label_codes)).to_dict()
    genre = make_pairs_table(200)["genre"]
    scopes = [(result, genre != ""), *((result["genres"][g], genre == g) for g in set(genre))]
    for counts, mask in scopes:
        assert len(counts["agreement"]["kappas"]) == 3
        for actual in counts["agreement"]["kappas"]:
            a, b = label_codes[actual["a"]], label_codes[actual["b"]]
            is_shared = (a != "-") & (b != "-") & mask
            assert actual["kappa"] == pytest.approx(
                cohen_kappa_score(a[is_shared], b[is_shared]), abs=1e-12
            )
        codes = [
            [np.nan if c == "-" else ord(c) for c in values[mask]]
            for values in label_codes.values()
        ]
        expected = krippendorff.alpha(codes, level_of_measurement="nominal")
        assert counts["agreement"]["alpha"] == pytest.approx(expected)


def test_kappa_is_undefined_for_constant_labels():
    assert compute_agreement(make_judged_table(anna="aaa", ben="aaa"))["kappas"][0]["kappa"] is None


def test_cross_validation_counts_merged_pairs_and_reports_agreement():
    table = make_pairs_table(40)
    report = run_logistic_cv(
        pd.concat([table.assign(annotator=name) for name in "xy"]), folds=3
    ).to_dict()
    assert (report["pairs"], "Cohen's kappa 1.00" in " ".join(report["notes"])) == (40, True)


def test_agreement_of_raters_uses_labels_derived_from_scores():
    table = make_rated_table(anna=[90, 10, 50, 40], ben=[4, 5, 3, 1], max=[1, 2, 0, 100])
    assert encode_labels(nodeele.read_corpus(table[:8])) == "aa"
    assert encode_labels(nodeele.read_corpus(table, mediator="max")) == "ba"
    assert compute_agreement(table[:8])["kappas"][0]["observed"] == 0.5


def test_z_normalisation_removes_rater_scales():
    table = make_rated_table(mild=[90, None, 100, None], harsh=[None, 40, None, 10])
    assert encode_labels(nodeele.read_corpus(table)) == "aa"
    assert encode_labels(nodeele.read_corpus(table, z_normalise=True)) == "ba"
    parts = [make_scored_table(4, 3, seed).assign(doc_id=str(seed)) for seed in (0, 1)]
    assert "z-normalised" in " ".join(nodeele.read_corpus(parts, z_normalise=True).notes)


def test_z_normalisation_rejects_file_per_system(write_file):
    files = [
        write_file(part, f"{name}.tsv") for name, part in make_scored_table(4, 2).groupby("system")
    ]
    with pytest.raises(InputError, match="line 2 has no annotator"):
        nodeele.read_corpus(files, z_normalise=True)


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (make_judged_table(anna="aabt", ben="abba"), "abbb"),
        (make_rated_table(anna=[90, 10, 50, 40], ben=[4, 5, 3, 1]), "ba"),
    ],
)
def test_disagreement_sheet_round_trip_applies_mediator_labels(
    run_cli, write_file, tmp_path, table, expected
):
    path, sheet = write_file(table), tmp_path / "open.xlsx"
    assert run_cli("check", path, "--disagreements", sheet)[0] == 0
    book = openpyxl.load_workbook(sheet)
    header, *rows = book.active.iter_rows()
    assert rows[0][-1].value == "anna: a; ben: b"
    for row in rows:
        row[[cell.value for cell in header].index("label")].value = "b"
    book.save(sheet)
    for name in (None, "open", "open.xlsx", str(sheet)):
        corpus = nodeele.read_corpus(path, sheet, mediator=name)
        assert (encode_labels(corpus), len(nodeele.check(corpus).disagreements())) == (expected, 0)
    assert "not overwritten" in run_cli("check", path, "--disagreements", sheet)[2]


def test_scale_correlated_with_system_is_rejected():
    table = make_mixed_scale_table(ROW_INDICES % 2 == 0)
    with pytest.raises(InputError, match=r"second has 1 to 5, and first has 20 to 100.* 40 pairs"):
        nodeele.feature_table(table)
    with pytest.raises(InputError, match="two scales"):
        validate_table([rows.drop(columns="annotator") for _, rows in table.groupby("system")])


def test_scales_that_affect_no_label_are_accepted():
    assert validate_table(make_mixed_scale_table(ROW_INDICES < 40)) == ()
    assert (
        validate_table(pd.concat([make_mixed_scale_table(True), make_mixed_scale_table(False)]))
        == ()
    )
    assert validate_table(make_mixed_scale_table(ROW_INDICES % 3 == 0), z_normalise=True) == ()


def test_strict_rater_of_penalties_is_accepted():
    table = make_mixed_scale_table(ROW_INDICES % 2 == 0).assign(
        human_score=[0, 0, 1, 1, 5, 0, 25, 5] * 10
    )
    assert validate_table(table) == validate_table(table, lower_is_better=True) == ()
