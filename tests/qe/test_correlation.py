import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from nodeele import InputError, qe_evaluate
from nodeele.qe.correlation import compute_williams_p_value


def make_rated_table(size=200, seed=0):
    rng = np.random.default_rng(seed)
    ratings = rng.normal(size=size)
    return pd.DataFrame(
        {
            "source": [f"source {seed} {n}" for n in range(size)],
            "translation": "text",
            "human_score": ratings,
            "qe_good": ratings + rng.normal(size=size),
            "qe_negated": -ratings + rng.normal(size=size),
            "metric_weak": ratings + 5 * rng.normal(size=size),
        }
    )


def evaluate_table(table, **options):
    return qe_evaluate(table, **options).to_frame().set_index("score")


def test_pearson_r_and_interval_match_scipy():
    table = make_rated_table()
    table.loc[:9, "qe_negated"] = np.nan
    actual = evaluate_table(table).loc["qe_negated"]
    expected = stats.pearsonr(table["qe_negated"][10:], table["human_score"][10:])
    assert actual["translations"] == 190
    assert [actual["r"], actual["low"], actual["high"]] == pytest.approx(
        [expected.statistic, *expected.confidence_interval()]
    )


def test_williams_p_value_matches_steigers_example():
    # Steiger (1980), case A: t = -0.89 with 100 degrees of freedom.
    assert compute_williams_p_value(0.4, 0.5, 0.1, 103) == pytest.approx(
        2 * stats.t.sf(0.8913, 100), abs=1e-3
    )


def test_williams_test_has_five_percent_false_positive_rate():
    rng = np.random.default_rng(0)
    covariance = [[1, 0.5, 0.5], [0.5, 1, 0.7], [0.5, 0.7, 1]]
    samples = (np.corrcoef(rng.multivariate_normal([0] * 3, covariance, 40).T) for _ in range(3000))
    assert (
        0.04
        < np.mean([compute_williams_p_value(r[0, 1], r[0, 2], r[1, 2], 40) < 0.05 for r in samples])
        < 0.06
    )


def test_scores_are_compared_by_absolute_correlation():
    actual = evaluate_table(
        make_rated_table().assign(qe_copy=lambda table: -table["qe_good"], qe_constant=1)
    )
    assert actual["outperformed_by"].map(len).to_dict() == {
        "qe_good": 0,
        "qe_negated": 0,
        "metric_weak": 3,
        "qe_copy": 0,
        "qe_constant": 0,
    }
    assert np.isnan(actual["r"]["qe_constant"])
    assert evaluate_table(make_rated_table(), lower_is_better=True)["r"]["qe_good"] < -0.5
    assert (
        "lower_is_better=True"
        in qe_evaluate(make_rated_table().rename(columns={"qe_negated": "qe_tp"})).notes[-1]
    )


def test_best_head_is_selected_on_the_development_set():
    dev, test = (
        make_rated_table(seed=1).assign(split="dev"),
        make_rated_table().assign(split="test20"),
    )
    dev = dev.assign(qe_head_1_1=dev["metric_weak"], qe_head_2_5=dev["qe_negated"])
    test = test.assign(qe_head_1_1=test["qe_good"], qe_head_2_5=test["metric_weak"])
    for actual in (evaluate_table(test, dev=dev), evaluate_table(pd.concat([dev, test]))):
        assert actual["r"]["qe_ent_best"] == actual["r"]["metric_weak"]
        assert actual["translations"].eq(200).all() and "qe_head_1_1" not in actual.index
    assert "qe_ent_best" not in evaluate_table(test).index
    with pytest.raises(InputError, match="not in the test set"):
        evaluate_table(test, dev=test)
    with pytest.raises(InputError, match="scores='all,heads'"):
        evaluate_table(make_rated_table(), dev=dev)


def test_ratings_are_averaged_within_each_language_pair():
    table = make_rated_table()
    repeated = [table.assign(human_score=table["human_score"] + shift) for shift in (-1, 1)]
    assert evaluate_table(pd.concat(repeated))["r"].tolist() == pytest.approx(
        evaluate_table(table)["r"].tolist()
    )
    both = evaluate_table(pd.concat([table.assign(lp="en-de"), repeated[1].assign(lp="en-el")]))
    assert both["r"].tolist() == pytest.approx(evaluate_table(table)["r"].tolist() * 2)


def test_evaluate_command_writes_text_plot_json_and_html(run_cli, write_file, tmp_path):
    table = (
        make_rated_table()
        .rename(columns={"qe_good": "qe_$<b>"})
        .drop(columns=["source", "translation"])
    )
    outputs = [tmp_path / name for name in ("plot.svg", "report.json", "report.html")]
    options = [
        x for pair in zip(["--plot", "--json", "--html"], outputs, strict=True) for x in pair
    ]
    status, stdout, _ = run_cli("qe", "evaluate", write_file(table), *options)
    plot, report, page = (path.read_text(encoding="utf-8") for path in outputs)
    assert status == 0 and "follows the humans best" in stdout.split("\n")[0]
    assert max(map(len, stdout.split("\n"))) <= 80
    assert "qe_$&lt;b&gt;" in plot and "$<b>" not in page and page.count("<svg") == 3
    assert len(json.loads(report)["language_pairs"][""]["williams"]) == 3


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (make_rated_table().drop(columns="human_score"), "columns='human_score="),
        (make_rated_table().filter(regex="^(?!qe_|metric_)"), "qe score"),
        (make_rated_table(4), "No correlation is defined"),
        (make_rated_table().assign(human_score=1), "No correlation is defined"),
    ],
)
def test_undefined_correlation_is_rejected(table, message):
    with pytest.raises(InputError, match=message):
        qe_evaluate(table)


def test_duplicate_sources_do_not_narrow_intervals_or_p_values():
    table = make_rated_table(60)
    copies = pd.concat(table.assign(system=f"system {index}") for index in range(8))
    expected, actual = (qe_evaluate(t).to_dict()["language_pairs"][""] for t in (table, copies))
    for name, correlation in expected["scores"].items():
        assert actual["scores"][name]["translations"] == 480
        for key in ("r", "low", "high"):
            assert actual["scores"][name][key] == pytest.approx(correlation[key])
    p_values = [[test["p_value"] for test in result["williams"]] for result in (expected, actual)]
    assert p_values[1] == pytest.approx(p_values[0])


def test_report_does_not_overwrite_its_input(write_file):
    table_path = write_file(make_rated_table())
    original_bytes = table_path.read_bytes()
    with pytest.raises(InputError, match="input"):
        qe_evaluate(table_path).to_json(table_path, force=True)
    assert table_path.read_bytes() == original_bytes
