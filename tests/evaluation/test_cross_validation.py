from dataclasses import replace

import numpy as np
import pytest

import nodeele
from nodeele import InputError
from nodeele.evaluation.folds import FoldRunner
from nodeele.models import MODELS
from nodeele.options import DEFAULT_MODELS
from support import make_pairs_table, make_scored_table, run_logistic_cv

ALL_MODELS = ",".join(DEFAULT_MODELS)


def test_shuffled_labels_yield_chance_accuracy_with_smote():
    table = make_pairs_table(400)
    table["label"] = np.random.default_rng(1).permutation(["a"] * 320 + ["b"] * 80)
    report = run_logistic_cv(table, models=ALL_MODELS, smote="on", folds=3)
    assert "SMOTE was on, for" in str(report)
    for name in DEFAULT_MODELS:
        is_correct = (report.predictions[f"p_{name}"] > 0.5) == (table["label"] == "a")
        assert 0.41 < is_correct.groupby(table["label"]).mean().mean() < 0.59, name
        assert 0.42 < is_correct.mean() < 0.58, name


def test_fold_predictions_are_independent_of_test_labels():
    table = make_pairs_table(60, a_win_rate=0.75)
    before = run_logistic_cv(table, models=ALL_MODELS, folds=2).predictions
    is_first_fold = before["fold"] == 1
    table.loc[is_first_fold, "label"] = table["label"].map({"a": "b", "b": "a"})
    after = run_logistic_cv(table, models=ALL_MODELS, folds=2).predictions
    assert after[is_first_fold].filter(like="p_").equals(before[is_first_fold].filter(like="p_"))
    assert not after[~is_first_fold]["p_nodeele"].equals(before[~is_first_fold]["p_nodeele"])


@pytest.mark.parametrize(
    ("system_count", "options"),
    [(2, {"models": "nodeele"}), (4, {"split": "system"}), (4, {"smote": "on"})],
)
def test_results_are_invariant_to_system_names(system_count, options):
    table = make_scored_table(60, system_count)
    renamed = table.replace({"system": {"s0": "zeta", "s1": "alpha", "s2": "s0"}})
    first, second = (run_logistic_cv(t, folds=2, **options) for t in (table, renamed))
    assert first.predictions.filter(like="p_").equals(second.predictions.filter(like="p_"))
    assert first.to_frame().equals(second.to_frame())


@pytest.mark.parametrize(
    ("labels", "note"),
    [
        ("ab" * 10, "are few"),
        ("b" + "a" * 19, "SMOTE was skipped"),
        ("a" * 20, "SMOTE was skipped"),
    ],
)
def test_all_models_train_on_small_imbalanced_corpus(labels, note):
    report = run_logistic_cv(
        make_pairs_table(20).assign(label=list(labels)), models=ALL_MODELS, smote="on", folds=2
    )
    assert report.predictions.filter(like="p_").stack().between(0, 1).sum() == 20 * 5
    assert note in " ".join(report.to_dict()["notes"])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (make_pairs_table(9), "at least 10 decisive pairs"),
        (make_pairs_table(20).assign(label="tie"), "0 are decisive"),
        (make_pairs_table(20).rename(columns={"label": "lable"}), "No pair is judged.*lable"),
        (make_pairs_table(20).assign(source="s"), "2 different sources"),
        (make_pairs_table(20).assign(source=["s"] * 19 + ["t"]), "only 1 decisive"),
    ],
)
def test_insufficient_training_data_raises_input_error(table, message):
    with pytest.raises(InputError, match=message):
        run_logistic_cv(table)


def test_reported_accuracy_matches_prediction_table():
    table = make_scored_table()
    table["human_score"] += np.random.default_rng(0).integers(-2, 3, len(table))
    report = run_logistic_cv(table)
    result, pairs = report.to_dict(), report.predictions
    assert len(pairs) == result["judged_pairs"] == 40 * 6
    pairs = pairs[pairs["decisive"] == 1]
    is_correct = (pairs["p_logistic"] > 0.5) == (pairs["label"] == "a")
    assert (result["pairs"], result["models"]["logistic"]["accuracy"]) == (
        len(pairs),
        is_correct.mean(),
    )
    by_genre = {g: r["models"]["logistic"]["accuracy"] for g, r in result["genres"].items()}
    assert by_genre == is_correct.groupby(pairs["genre"]).mean().to_dict()


def test_smote_both_equals_separate_on_and_off_runs():
    table = make_pairs_table(80, a_win_rate=0.75)
    both, on, off = (run_logistic_cv(table, folds=3, smote=mode) for mode in ("both", "on", "off"))
    assert both.predictions["p_logistic"].equals(on.predictions["p_logistic"])
    assert both.predictions["p_logistic_no_smote"].equals(off.predictions["p_logistic"])
    assert not on.predictions.equals(off.predictions)
    assert "with and without SMOTE" in str(both)


@pytest.mark.parametrize("with_smote_ablation", [True, False])
def test_smote_ablation_runs_immediately_or_is_deferred(with_smote_ablation, monkeypatch):
    table, stages = make_pairs_table(80, a_win_rate=0.75), set()
    report = run_logistic_cv(
        table,
        folds=2,
        with_smote_ablation=with_smote_ablation,
        progress=lambda stage, *_: stages.add(stage),
    )
    assert ("Without SMOTE" in stages) == with_smote_ablation
    expected = run_logistic_cv(table, folds=2, smote="off").to_frame()["accuracy"]["logistic"]
    if with_smote_ablation:
        monkeypatch.delattr(FoldRunner, "_run_folds")
    (chart,) = (chart for chart in report._get_document().charts if chart.name == "smote")
    assert chart.panels[0].series["without"]["(all)"].value == expected


def test_external_scores_are_baselines_and_not_features():
    table = make_scored_table()
    scores = table["human_score"]
    with_metrics = table.assign(
        metric_Good=scores,
        metric_Penalty=-scores,
        metric_Flat=1,
        metric_Partial=scores.where(table["genre"] == "legal"),
        metric_Empty=None,
        qe_tp=scores,
    )
    report = run_logistic_cv(with_metrics)
    models = report.to_frame().filter(regex="metric_|qe_", axis="index")
    assert models["accuracy"].fillna(-1).tolist() == [1, 1, 0.5, 1, -1]
    assert models["pairs"]["metric_Partial"] == report.to_dict()["genres"]["legal"]["pairs"]
    assert "metric_Penalty runs clearly against" in str(report)
    assert report.predictions.equals(run_logistic_cv(table).predictions)


def test_pairs_table_provides_external_scores_by_side():
    table = make_pairs_table(40)
    table = table.assign(metric_COMET_a=(table["label"] == "a") * 1, metric_COMET_B=0.5)
    assert run_logistic_cv(table, folds=2).to_frame()["accuracy"]["metric_COMET"] == 1


def test_usual_winner_baseline_generalises_to_unseen_language_pair():
    table = make_pairs_table(80, a_win_rate=0.8)
    table["lp"] = "en-a" + table["doc_id"].str[1:].astype(int).map(
        "abcdefghijklmnopqrst".__getitem__
    )
    models = run_logistic_cv(table).to_frame()
    assert models["accuracy"]["usual_winner"] == (table["label"] == "a").mean()
    assert models["upset_accuracy"]["usual_winner"] == 0
    assert models["lead"]["usual_winner"] > 0.1


def test_options_accept_numpy_values():
    table = make_pairs_table(40).assign(lp="en-gr")
    report = run_logistic_cv(
        table, genre=table["genre"].unique(), seed=np.int64(1), folds=np.int64(2)
    )
    assert '"seed": 1' in report.to_json()
    notes = " ".join(report.to_dict()["notes"])
    assert "genres are used: legal, medical." in notes
    assert "no stemmer for the target language 'gr'" in notes


def test_progress_callback_counts_folds():
    calls = []
    run_logistic_cv(
        make_pairs_table(20), folds=2, smote="both", progress=lambda *call: calls.append(call)
    )
    assert calls[-3:] == [("Training and testing", count, 2) for count in range(3)]


def test_notes_report_subsampled_training_set(monkeypatch):
    monkeypatch.setitem(MODELS, "svm", replace(MODELS["svm"], max_pairs=25))
    notes = run_logistic_cv(make_pairs_table(80), models="svm", folds=2).to_dict()["notes"]
    assert "Of up to 40 training pairs a fold, these learned from a random sample: svm 25." in notes


def test_nodeele_outperforms_chrf_and_is_calibrated_on_public_data(data_directory):
    report = nodeele.cross_validate(
        data_directory / "data/scored/bio-mqm.en-es.tsv.gz", models="nodeele"
    )
    models = report.to_frame()
    assert models["accuracy"]["chrf"] == pytest.approx(0.646, abs=0.001)
    assert models["lead"]["chrf"] > 0.03
    assert models["significant"]["chrf"]
    probability = report.predictions.query("decisive == 1")["p_nodeele"]
    confidence = np.maximum(probability, 1 - probability).mean()
    assert confidence == pytest.approx(models["accuracy"]["nodeele"], abs=0.03)


def test_non_finite_margins_raise_floating_point_error(monkeypatch):
    monkeypatch.setattr(
        "nodeele.models.baselines._LogisticScorer.__call__",
        lambda _, rows, features: np.full(len(rows), np.nan),
    )
    with nodeele.workers(1), pytest.raises(FloatingPointError, match="logistic"):
        run_logistic_cv(make_pairs_table(40), folds=2)
