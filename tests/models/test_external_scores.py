"""External scores as features, and reference-free models."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import nodeele
from nodeele import InputError, InputWarning
from nodeele.features.extraction import extract_features
from nodeele.features.feature_sets import GROUP_BY_FEATURE, REFERENCE_FREE_FEATURES
from support import (
    JUDGED_PATH,
    compute_accuracy,
    get_first_comparison,
    make_pairs_table,
    make_scored_table,
    run_logistic_cv,
    sample_words,
)


def make_score_table(size=120, seed=0, a_win_rate=0.5):
    """Return pairs with random texts, whose label is determined by the score qe_true."""
    table, rng = make_pairs_table(size, seed, a_win_rate), np.random.default_rng(seed + 100)
    for side in "ab":
        table[f"translation_{side}"] = [" ".join(sample_words(rng, 8)) for _ in range(size)]
        table[f"qe_true_{side}"] = (table["label"] == side) + rng.random(size) / 2
        table[f"qe_noise_{side}"] = rng.normal(size=size)
    return table


def to_line_inputs(table):
    outputs = {"north": table["translation_a"], "south": table["translation_b"]}
    return table["source"], table["reference"], outputs


@pytest.fixture(scope="module")
def score_judge():
    return nodeele.train(make_score_table(), use_scores="qe_*")


@pytest.fixture(scope="module")
def reference_free_judge():
    table = make_score_table().drop(columns="reference")
    return nodeele.train(table, use_scores="qe_true", no_reference=True)


def test_cv_reports_the_score_ablation_on_the_same_folds():
    table = make_score_table()
    report, plain_report = run_logistic_cv(table, use_scores="qe_*"), run_logistic_cv(table)
    assert report.predictions["p_logistic_no_scores"].equals(plain_report.predictions["p_logistic"])
    report_dict = report.to_dict()
    assert report_dict["models"]["logistic"]["accuracy"] > 0.9 > 0.65
    assert report_dict["models"]["logistic_no_scores"]["accuracy"] < 0.65
    assert report_dict["models"]["qe_true"]["accuracy"] == 1
    assert report_dict["appended_scores"]["gains"]["logistic"]["significant"]
    assert report_dict["appended_scores"]["folds_used"]["qe_true"] == 10
    assert report_dict["signature"]["scores"] == "qe_noise+qe_true"
    assert "Without the appended scores it is" in str(report)


def test_every_default_model_uses_appended_scores():
    report = nodeele.cross_validate(make_score_table(), 2, use_scores="qe_true").to_dict()
    for name in ("nodeele", "svm", "rf", "logistic"):
        assert report["appended_scores"]["gains"][name]["lead"] > 0.2
    assert "paper_no_scores" in report["models"]


def test_noise_scores_do_not_reduce_accuracy():
    gains = []
    for seed in range(4):
        table, rng = make_scored_table(40, seed=seed), np.random.default_rng(seed)
        table["human_score"] += rng.normal(0, 3, len(table))
        noise = {f"qe_{n}": rng.standard_cauchy(len(table)) for n in range(11)}
        report = run_logistic_cv(table.assign(**noise), use_scores="qe_*").to_dict()
        gains.append(report["appended_scores"]["gains"]["logistic"]["lead"])
    assert np.mean(gains) > -0.005


def test_one_sided_score_does_not_leak_the_system():
    table = make_score_table(a_win_rate=0.9).assign(qe_true_b=np.nan)
    report = run_logistic_cv(table, use_scores="qe_true", smote="off")
    assert report.predictions["p_logistic"].equals(report.predictions["p_logistic_no_scores"])
    assert "lack a score on a side" in " ".join(report.to_dict()["notes"])


def test_prediction_is_invariant_to_the_side_of_a_missing_score(score_judge):
    table = make_score_table(20, seed=1)
    is_missing = np.arange(20) < 10
    actual = []
    for sides in ("a", "b", "ab"):
        masked_scores = {f"qe_true_{s}": table[f"qe_true_{s}"].mask(is_missing) for s in sides}
        with pytest.warns(InputWarning, match="qe_true 10"):
            actual.append(score_judge.predict(table.assign(**masked_scores))["p_nodeele"].tolist())
    assert actual[0] == actual[1] == actual[2]
    assert actual[0][10:] == score_judge.predict(table)["p_nodeele"].tolist()[10:]


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_accuracy_is_robust_to_score_scale_and_outliers(scale):
    table = make_score_table()
    table[["qe_true_a", "qe_true_b"]] *= scale
    table.loc[0, f"qe_true_{table['label'][0]}"] = 1e300
    assert (
        run_logistic_cv(table, use_scores="qe_true").to_dict()["models"]["logistic"]["accuracy"]
        > 0.9
    )


def test_saved_model_requires_its_score_columns(score_judge, tmp_path):
    score_judge.save(tmp_path)
    judge, table = nodeele.load(tmp_path), make_score_table(40, seed=1)
    assert judge.scores == ["qe_noise", "qe_true"] and "weight: `qe_true`." in judge.card
    assert compute_accuracy(judge.predict(table)) > 0.9
    for incomplete_table in (
        table.drop(columns="qe_true_b"),
        table.assign(qe_true_a="", qe_true_b=""),
    ):
        with pytest.raises(InputError, match=r"the input: qe_true\."):
            judge.predict(incomplete_table)


def test_scores_are_antisymmetric_and_not_deduplicated_by_text(score_judge):
    table = make_score_table(10, seed=1)
    names = {
        name: name[:-1] + {"a": "b", "b": "a"}[name[-1]] for name in table.filter(regex="_[ab]$")
    }
    actual = score_judge.predict(table)["p_nodeele"]
    assert (actual + score_judge.predict(table.rename(columns=names))["p_nodeele"]).eq(1).all()
    negated_table = table.assign(qe_true_a=table["qe_true_b"], qe_true_b=table["qe_true_a"])
    combined = score_judge.predict(pd.concat([table, negated_table]))["p_nodeele"].to_numpy()
    assert (
        combined[:10] == pytest.approx(actual.to_numpy())
        and ((combined[10:] > 0.5) != (actual > 0.5)).all()
    )


def test_compare_accepts_scores_as_columns_lists_or_files(
    score_judge, run_cli, write_file, tmp_path
):
    table = make_score_table(40, seed=1, a_win_rate=0.9)
    result = nodeele.compare(table, judge=score_judge)
    assert (
        result.winner == "north"
        and next(iter(get_first_comparison(result)["drivers"])) == "qe_true"
    )
    score_lists = {name: [table[f"{name}_a"], table[f"{name}_b"]] for name in score_judge.scores}
    list_result = nodeele.compare(
        *to_line_inputs(table),
        judge=score_judge,
        scores=score_lists,
        language_pair="en-de",
        docs=table["doc_id"],
    )
    assert (
        get_first_comparison(list_result)["preference"]
        == get_first_comparison(result)["preference"]
    )

    def write_column(column):
        return write_file("".join(f"{value}\n" for value in table[column]), column)

    score_judge.save(tmp_path / "judge")
    command = [
        "compare",
        "-s",
        write_column("source"),
        "-r",
        write_column("reference"),
        "-l",
        "en-de",
        "--json",
        "-",
    ]
    command += [
        "-t",
        write_column("translation_a"),
        write_column("translation_b"),
        "--model",
        tmp_path / "judge",
    ]
    command += ["--docs", write_column("doc_id")]
    status, _, stderr = run_cli(*command)
    assert status == 2 and "qe_noise, qe_true" in stderr
    line_options = [
        f"{name[3:]}={write_column(f'{name}_a')},{write_column(f'{name}_b')}"
        for name in score_lists
    ]
    tables = [
        write_file(
            pd.DataFrame({"seg_id": range(1, 41), **{n: score_lists[n][s] for n in score_lists}})[
                ::-1
            ],
            str(s),
        )
        for s in (0, 1)
    ]
    for scores in (line_options, [f"qe_*={tables[0]},{tables[1]}"]):
        _, stdout, _ = run_cli(*command, "--scores", *scores, "--use-scores", "qe_*")
        assert (
            json.loads(stdout)["comparisons"][0]["preference"]
            == get_first_comparison(result)["preference"]
        )
    status, _, stderr = run_cli(
        *command, "--scores", f"true={write_column('qe_true_a')},{write_file('1', 'one')}"
    )
    assert status == 2 and "has 1 values of qe_true, and there are 40" in stderr


def format_comet_json(table, *sides):
    rows = {
        f"out/{side}.txt": [
            {"src": source, "mt": f"{text} ", "ref": "", "COMET": value, "errors": []}
            for source, text, value in table[
                ["source", f"translation_{side}", f"qe_true_{side}"]
            ].to_numpy()
        ]
        for side in sides
    }
    return json.dumps(rows, indent=4, ensure_ascii=False)


def format_comet_stdout(table, *sides):
    lines = [
        f"out/{table[f'system_{side}'][0]}\tSegment {n}\tscore: {table[f'qe_true_{side}'][n]:.9f}"
        for n in range(len(table))
        for side in sides
    ]
    return "\n".join(["Predicting: 100%", *lines, "out/north\tscore: 0.5000\n"])


def format_metricx_jsonl(table, side):
    names = {f"translation_{side}": "hypothesis", f"qe_true_{side}": "prediction"}
    rows = table.rename(columns=names)[["source", "hypothesis", "prediction"]]
    return rows.to_json(orient="records", lines=True)


def compare_with_scores(judge, table, scores):
    result = nodeele.compare(
        table["source"], None, to_line_inputs(table)[2], judge=judge, scores=scores
    )
    return result.segments["p_nodeele"].to_numpy()


@pytest.mark.filterwarnings("ignore::nodeele.InputWarning")
@pytest.mark.parametrize(
    "format_scores", [format_comet_json, format_comet_stdout, format_metricx_jsonl]
)
def test_compare_parses_comet_and_metricx_output(reference_free_judge, write_file, format_scores):
    table = make_score_table(30, seed=1)
    expected = compare_with_scores(
        reference_free_judge, table, {"true": [table.qe_true_a, table.qe_true_b]}
    )
    files = [write_file("\ufeff" + format_scores(table, s).replace("\n", "\r\n"), s) for s in "ab"]
    combined_files = (
        []
        if format_scores is format_metricx_jsonl
        else [write_file(format_scores(table, "b", "a"), "both")]
    )
    for paths in (files, *combined_files, *([path, path] for path in combined_files)):
        actual = compare_with_scores(reference_free_judge, table, {"true": paths})
        assert actual == pytest.approx(expected, abs=1e-6)
    with pytest.raises(InputError, match=r"north.*order"):
        compare_with_scores(reference_free_judge, table, {"true": files[::-1]})
    with pytest.raises(InputError, match="a file for each"):
        compare_with_scores(reference_free_judge, table, {"true": files[0]})
    for broken in (
        format_scores(table[:-1], "a"),
        format_scores(table, "a")[:200],
        format_scores(table, "a") * 2,
    ):
        with pytest.raises(InputError, match="broken"):
            compare_with_scores(
                reference_free_judge, table, {"true": [write_file(broken, "broken"), files[1]]}
            )


@pytest.mark.parametrize(
    ("factor", "message"), [(-3, "other sign"), (100, "unit"), (0.01, "unit"), (1.5, None)]
)
def test_score_with_another_sign_or_unit_is_rejected(reference_free_judge, factor, message):
    table = make_score_table(30, seed=1)
    table["qe_true_b"] *= factor
    if message is None:
        assert compute_accuracy(reference_free_judge.predict(table)) > 0.9
    else:
        with pytest.raises(InputError, match=f"qe_true ranged.*for south.*{message}"):
            reference_free_judge.predict(table)


@pytest.mark.filterwarnings("ignore::nodeele.InputWarning")
def test_metricx_scores_are_negated_for_a_negative_training_range(reference_free_judge, write_file):
    table, model = make_score_table(30, seed=1), reference_free_judge._model
    provenance = replace(model.provenance, score_ranges={"qe_true": [-2, 0]})
    judge = nodeele.Judge(replace(model, provenance=provenance))
    expected = compare_with_scores(judge, table, {"true": [-table.qe_true_a, -table.qe_true_b]})
    files = [write_file(format_metricx_jsonl(table, side), side) for side in "ab"]
    assert compare_with_scores(judge, table, {"true": files}) == pytest.approx(expected, abs=1e-6)
    with pytest.raises(InputError, match="no score for each segment"):
        compare_with_scores(
            judge, table, {"true": write_file("north\tscore: 0.8\nsouth\tscore: 0.7\n")}
        )


def test_two_combined_noisy_metrics_outperform_each_single_metric():
    table, rng = make_score_table(500), np.random.default_rng(0)
    for name in ("metric_x_a", "metric_x_b", "metric_y_a", "metric_y_b"):
        # metric_y is a penalty, on another scale.
        scale = 1 if "x" in name else -25
        table[name] = scale * ((table["label"] == name[-1]) + rng.normal(size=len(table)))
    report = nodeele.cross_validate(table, 3, models="nodeele_no_lstm", use_scores="metric_*")
    accuracy = report.to_frame()["accuracy"]
    assert accuracy["nodeele_no_lstm"] > accuracy[["metric_x", "metric_y"]].max() + 0.03


def test_options_that_contradict_the_model_are_rejected(run_cli):
    for option in (["--use-scores", "qe_*"], ["--no-reference"]):
        status, _, stderr = run_cli("predict", JUDGED_PATH, *option, "-o", "-")
        assert status == 2 and f" with {option[0]}" in stderr
    with pytest.raises(InputError, match=r"No score matches 'metric_.*qe_true"):
        run_logistic_cv(make_score_table(), use_scores="metric_*")


def test_reference_free_features_are_invariant_to_the_reference():
    table = pd.read_csv(JUDGED_PATH, sep="\t")
    altered_table = table.assign(reference=table["translation_b"].str.upper()[::-1].to_numpy())
    actual = []
    for corpus in map(nodeele.read_corpus, (table, altered_table)):
        features = extract_features(corpus.pairs, GROUP_BY_FEATURE)
        actual.append(
            features.select_columns(sorted(REFERENCE_FREE_FEATURES & {*features.names}))[
                features.pairs
            ]
        )
    np.testing.assert_array_equal(*actual)


def test_reference_free_model_ignores_references(reference_free_judge, tmp_path):
    table = make_score_table(40, seed=1)
    reference_free_judge.save(tmp_path)
    actual = nodeele.load(tmp_path).predict(table.drop(columns="reference"))
    assert compute_accuracy(actual) > 0.9
    assert reference_free_judge.predict(table)["p_nodeele"].equals(actual["p_nodeele"])

    # Only the reference predicts these labels, and the baseline metrics still receive it.
    models = run_logistic_cv(make_pairs_table(), no_reference=True).to_dict()["models"]
    assert models["logistic"]["accuracy"] < 0.65 < 0.95 < models["chrf"]["accuracy"]
    unreferenced = run_logistic_cv(
        make_pairs_table().drop(columns="reference"), no_reference=True
    ).to_dict()
    assert list(unreferenced["models"]) == ["logistic", "usual_winner"]
    assert unreferenced["models"]["logistic"]["accuracy"] == models["logistic"]["accuracy"]


def test_compare_and_sheet_run_without_references(reference_free_judge):
    table = make_score_table(a_win_rate=0.5).drop(columns="reference")
    sheet = nodeele.sheet(table, size=30, no_reference=True).assign(label=["a", "b"] * 15)
    result = nodeele.compare(table, judge=reference_free_judge, judged=sheet)
    assert get_first_comparison(result)["human"]["judgments"] == 30 and "need references" in str(
        result
    )
    assert "BLEU" not in str(result) and len(result.segments) == len(table)
    sources, _, outputs = to_line_inputs(make_score_table(a_win_rate=0.5))
    scores = {"qe_true": {"south": table["qe_true_b"], "north": table["qe_true_a"]}}
    lines = nodeele.compare(
        sources, None, outputs, judge=reference_free_judge, scores=scores, language_pair="en-de"
    )
    assert get_first_comparison(lines)["wins"] == get_first_comparison(result)["wins"]
    with pytest.raises(InputError, match=r"no.reference"):
        nodeele.compare(table)
