"""The charts and tables of the full reports, and their LaTeX and SVG output."""

import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score

import nodeele
from nodeele.qe.token_scores import TokenScores
from nodeele.report.drawing import truncate_labels
from nodeele.report.highlighting import DIFFERS, OMITS, UNCERTAIN, highlight_text
from nodeele.report.latex import escape_latex
from nodeele.text.normalisation import normalise_text
from support import (
    JUDGED_PATH,
    make_pairs_table,
    make_scored_table,
    make_system_outputs,
    run_logistic_cv,
    swap_sides,
)

SPECIAL_NAMES = ["[a]_50% & $x^2$ #1", r"*\input{/x}~<b>|--"]


def make_noisy_table(size=200, a_win_rate=0.75, **columns):
    table = make_pairs_table(size, a_win_rate=a_win_rate).assign(**columns)
    table.loc[::5, "label"] = table["label"][::5].map({"a": "b", "b": "a"})
    return table


def get_charts(result):
    return {chart.name: chart for chart in result._get_document().charts}


@pytest.fixture(scope="module")
def report():
    return nodeele.cross_validate(make_noisy_table(), 3, models="nodeele,svm,rf")


def test_cv_document_contains_paper_and_diagnostic_charts(report):
    assert set(get_charts(report)) == {
        *("human-preference", "smote", "f1", "metrics", "models-by-genre"),
        *("accuracy", "calibration", "coverage", "feature-groups"),
    }
    assert list(get_charts(report)["models-by-genre"].panels[0].series) == [
        "NoDeeLe",
        "SVM",
        "Random forest",
    ]


def test_chart_values_match_out_of_fold_predictions(report):
    table, actual = make_noisy_table(), get_charts(report)
    legal = (table["genre"] == "legal").to_numpy()
    p, a_wins = report.predictions["p_nodeele"].to_numpy(), (table["label"] == "a").to_numpy()
    wins, ties, losses, _ = actual["human-preference"].panels[0].rows["legal"]
    assert (wins, ties, losses) == (a_wins[legal].sum(), 0, (~a_wins[legal]).sum())
    f1 = actual["f1"].panels[0].series["south"]["legal"]
    assert f1.value == pytest.approx(f1_score(~a_wins[legal], p[legal] < 0.5))
    assert f1.low < f1.value < f1.high
    bleu = nodeele.feature_table(table)["bleu_b"][legal].mean()
    assert 100 * actual["metrics"].panels[0].series["south"]["legal"].value == pytest.approx(bleu)

    is_correct = ((p > 0.5) == a_wins)[np.argsort(-abs(p - 0.5))]
    assert actual["coverage"].panels[0].series["NoDeeLe"][0.3].value == pytest.approx(
        is_correct[:60].mean()
    )
    most_confident = max(actual["calibration"].panels[0].series["NoDeeLe"].items())
    assert most_confident[1].value == pytest.approx(is_correct[:34].mean())
    points = sum(float(row[1].split()[0]) for row in actual["feature-groups"].table.rows)
    assert points == pytest.approx(100 * np.where(a_wins, p - 0.5, 0.5 - p).mean(), abs=0.5)
    error_index = np.where(a_wins, p, 1 - p).argmin()
    assert report._get_document().sections[-1].visible_blocks[0].source.runs == [
        (table["source"][error_index], 0)
    ]


def test_smote_chart_equals_smote_both_ablation():
    models = run_logistic_cv(make_noisy_table(), smote="both").to_dict()["models"]
    (panel,) = get_charts(run_logistic_cv(make_noisy_table()))["smote"].panels
    assert panel.series["without"]["(all)"].value == models["logistic_no_smote"]["accuracy"]


def test_inapplicable_charts_are_omitted():
    small = make_pairs_table(12, segments_per_document=1).assign(genre="legal")
    assert set(get_charts(run_logistic_cv(small, folds=2, smote="off", models="svm"))) == {
        *("accuracy", "human-preference", "f1", "metrics")
    }
    sources, references, outputs = make_system_outputs(8)
    assert set(get_charts(nodeele.compare(sources, references, outputs))) == {"verdict"}
    same = nodeele.compare(make_pairs_table(60).assign(translation_b=lambda t: t["translation_a"]))
    assert not get_charts(same) and "What drives" not in same.to_html()


@pytest.mark.parametrize(
    "table",
    [
        make_scored_table(system_count=3),
        make_scored_table(system_count=5).assign(genre=np.repeat(["", "x", "y", "z"], 50)),
        make_scored_table().drop(columns=["system", "genre", "doc_id"]),
        make_noisy_table().drop(columns=["system_a", "system_b"]),
        make_noisy_table(genre=[f"g{n % 40}" for n in range(200)]),
        make_noisy_table().assign(label=lambda t: t["label"].mask(t["genre"] == "legal", "tie")),
        make_noisy_table().assign(genre=["alone", *["rest"] * 199], metric_x_a=1.0, metric_x_b=1.0),
        make_noisy_table()
        .drop(columns="label")
        .rename(columns={"translation_a": "pos", "translation_b": "neg"}),
    ],
)
def test_charts_are_non_empty_for_every_corpus_shape(table):
    report = run_logistic_cv(table, folds=2)
    for chart in get_charts(report).values():
        for panel in chart.panels:
            rows = getattr(panel, "series", None) or {"": panel.rows}
            assert all(0 < len(values) <= 25 for values in rows.values()), chart.name
    page = report.to_html()
    assert "nan" not in page.replace("dominant", "").split("<body")[1].split('id="mistakes"')[0]
    assert ">inf" not in page


@pytest.mark.parametrize(
    ("table", "sentence"),
    [
        (make_pairs_table(300).assign(label="a"), "Do not rely on this judge"),
        (make_noisy_table(), "is not clearly better than"),
        (
            make_noisy_table(metric_x_a=0.0).assign(
                metric_x_b=lambda t: t["label"].map({"a": -1, "b": 1})
            ),
            "trusted less than x,",
        ),
    ],
)
def test_headline_compares_judge_with_chance_and_best_metric(table, sentence):
    assert sentence in run_logistic_cv(table, folds=3).verdict


def test_cv_document_contains_annotator_agreement_table():
    table = pd.concat(
        [
            make_noisy_table(60).assign(annotator="x"),
            make_pairs_table(60, a_win_rate=0.75).assign(annotator="y"),
        ]
    )
    (actual,) = [
        t for t in run_logistic_cv(table, folds=2)._get_document().tables if "agreement" in t.title
    ]
    assert actual.rows[0][:3] == ["x and y", "60", "80.0"]


def test_breakdown_counts_sum_to_totals_with_leader_first():
    result = nodeele.compare(swap_sides(pd.read_csv(JUDGED_PATH, sep="\t")))
    verdict = result.to_dict()["comparisons"][0]
    totals = [verdict[name] for name in ("losses", "ties", "wins")]
    for name in ("verdict", "by-genre", "by-length"):
        (panel,) = get_charts(result)[name].panels
        assert panel.sides[0] == verdict[verdict["leading_side"]] == verdict["b"]
        assert np.sum([row[:3] for row in panel.rows.values()], axis=0).tolist() == totals
    rows = get_charts(result)["by-document"].table.rows
    assert np.array([row[1:] for row in rows], int).sum(axis=0).tolist() == totals


def test_data_digest_depends_only_on_content(write_file):
    def get_data_digests(table):
        results = run_logistic_cv(table, folds=2), nodeele.check(table), nodeele.compare(table)
        return [result.to_dict()["signature"]["data"] for result in results]

    table = make_pairs_table(30)
    assert get_data_digests(write_file(table)) == get_data_digests(table)
    assert get_data_digests(swap_sides(table)[::-1])[:2] == get_data_digests(table)[:2]
    edited = table.assign(translation_b=[*table["translation_b"][:-1], "changed"])
    assert not set(get_data_digests(edited)) & set(get_data_digests(table))
    assert (
        get_data_digests(table.assign(label=["tie", *table["label"][1:]]))[0]
        != get_data_digests(table)[0]
    )


def test_latex_and_figure_outputs_are_deterministic(run_cli, tmp_path):
    for command in (
        ["cv", JUDGED_PATH, "--models", "logistic", "--folds", 2],
        ["compare", JUDGED_PATH],
    ):
        contents = []
        for output_directory in (tmp_path / command[0] / "first", tmp_path / command[0] / "second"):
            outputs = "--latex", output_directory / "t.tex", "--figures", output_directory
            assert run_cli(*command, *outputs)[0] == 0
            contents.append({path.name: path.read_text() for path in output_directory.iterdir()})
        assert contents[0] == contents[1] and len(contents[0]) > 3
        assert all("version:" in text and "data:" in text for text in contents[0].values())
    status, _, errors = run_cli("compare", JUDGED_PATH, "--figures", JUDGED_PATH)
    assert status == 2 and "not a directory" in errors


def build_special_character_results():
    table = make_noisy_table(
        80,
        system_a=SPECIAL_NAMES[0],
        system_b=SPECIAL_NAMES[1],
        genre=SPECIAL_NAMES * 40,
        doc_id=range(80),
    )
    return run_logistic_cv(table, folds=2), nodeele.compare(table.assign(doc_id=table.index // 2))


def test_system_names_are_escaped_in_svg_and_latex(tmp_path):
    assert escape_latex(SPECIAL_NAMES[0]) == r"{[}a{]}\_50\% \& \$x\textasciicircum{}2\$ \#1"
    for result in build_special_character_results():
        assert r"\input" not in result.to_latex()
        texts = {
            text
            for path in result.save_figures(tmp_path / type(result).__name__)
            for text in ElementTree.parse(path).getroot().itertext()
        }
        assert set(SPECIAL_NAMES) <= texts


def test_latex_output_compiles_with_pdflatex(tmp_path):
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not on the PATH")
    tables = "".join(
        result.to_latex()
        for result in (*build_special_character_results(), nodeele.compare(JUDGED_PATH))
    )
    preamble = r"\documentclass{article}\usepackage[T1]{fontenc}"
    preamble += r"\usepackage{lmodern,array,booktabs,longtable}"
    (tmp_path / "paper.tex").write_text(f"{preamble}\\begin{{document}}\n{tables}\\end{{document}}")
    process = subprocess.run(
        ["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, capture_output=True
    )
    assert process.returncode == 0, process.stdout.decode()[-600:]
    assert "longtable" in tables.split("\n", 3)[3]


def test_save_figures_warns_about_stale_figures(tmp_path):
    nodeele.compare(JUDGED_PATH).save_figures(tmp_path)
    with pytest.warns(nodeele.InputWarning, match="by-genre.svg"):
        nodeele.compare(JUDGED_PATH, genre="legal").save_figures(tmp_path)


def test_html_renders_with_invalid_token_columns():
    table = make_scored_table(5, system_count=2).assign(tokens="12", logprobs="high")
    with pytest.warns(nodeele.InputWarning, match="Low-probability words are not highlighted"):
        assert "<h1>" in nodeele.compare(table).to_html()


def test_truncated_labels_remain_distinct():
    paths = [f"experiments/{run}/checkpoint-{n}/best/output.hyp" for run in "ab" for n in (10, 20)]
    labels = truncate_labels([*paths, "short"])
    assert len(set(labels)) == 5 and max(map(len, labels)) <= 22 and labels[-1] == "short"


def test_human_verdict_labels_judge_charts_separately(write_file):
    sources, references, outputs = make_system_outputs(worst=6, best=0, middle=3)
    table = pd.DataFrame({"source": sources, "translation_a": outputs["worst"], "label": "a"})
    sheets = [
        write_file(table.assign(translation_b=outputs[n]), f"{n}.tsv") for n in ("best", "middle")
    ]
    result = nodeele.compare(sources, references, outputs, judged=sheets)
    humans, judge = get_charts(result)["verdict"].panels
    assert result.winner == "worst" and (humans.title, judge.title) == ("Humans", "The judge")
    assert humans.series[""]["best"].value > 0.9 and judge.rows["best"][0] == 0
    assert str(sheets[0].parent) not in result.to_html() and "best.tsv" in result.to_html()


def test_headline_names_usual_winner_if_more_accurate():
    table = make_noisy_table(300, a_win_rate=0.97).assign(label="a")
    assert "usually wins gets 100.0%" in run_logistic_cv(table, folds=3, smote="off").verdict


def test_notebook_html_contains_figures_and_no_script():
    fragment = nodeele.compare(JUDGED_PATH)._repr_html_()
    assert "<svg" in fragment and "<script" not in fragment and "<html" not in fragment


def test_highlight_text_marks_differences_and_omissions():
    scores = TokenScores(np.log([0.9, 0.05, 0.9, 0.9, 0.9]), ["▁the", "▁", "red", "▁fox", "▁runs"])
    assert highlight_text(
        "the red fox runs", "en", "the brown fox often runs away", scores
    ).runs == [
        ("the ", 0),
        ("red", DIFFERS | UNCERTAIN),
        (" fox ", 0),
        ("", OMITS),
        ("runs", 0),
        ("", OMITS),
    ]


def test_text_direction_follows_language_despite_latin_names():
    text = "نسخة Microsoft Windows Professional."
    assert [highlight_text(text, language).direction for language in ("ar", "en")] == ["rtl", "ltr"]


def test_highlight_runs_concatenate_to_original_text():
    rng, pieces = (
        np.random.default_rng(0),
        [*"ab1.,- ", "東京", "😀", "שָׁ", "\u200d", "ไทย", "\x07", "e\u0301"],
    )
    for _ in range(500):
        text, reference = (
            normalise_text("".join(rng.choice(pieces, rng.integers(12)))) for _ in "tr"
        )
        scores = TokenScores(-9 * rng.random(len(reference.split())), reference.split())
        assert "".join(run for run, _ in highlight_text(text, "", reference, scores).runs) == text
