"""The text, JSON and HTML forms of a cross-validation report."""

import json
from html.parser import HTMLParser

import numpy as np
import pytest

from support import make_pairs_table, run_logistic_cv

SPECIAL_GENRES = ["<img src=x onerror=alert(1)>", "[bold]x[/red] :smile:", "医学", "g" * 90, ""]


@pytest.fixture(scope="module")
def report():
    table = make_pairs_table(100).assign(genre=np.repeat(SPECIAL_GENRES, 20), system_a="<script>")
    table.loc[table["genre"] == "", "label"] = "tie"
    return run_logistic_cv(table, folds=3)


def test_text_report_starts_with_conclusion_and_fits_80_columns(report):
    text = str(report)
    assert text.startswith("logistic agrees with the humans on ")
    assert max(map(len, text.splitlines())) <= 80
    assert "[bold]x[/red]" in text
    assert "seed:0" in text.replace("\n", "")


@pytest.mark.parametrize("method", ["to_html", "_repr_html_"])
def test_html_escapes_user_text(report, method):
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.handle_data = texts.append
    parser.feed(getattr(report, method)())
    assert "table" in tags
    assert not {"img", "script", "link"} & set(tags)
    assert {SPECIAL_GENRES[0], "F1 <script>"} <= set(texts)


def test_json_contains_signature_and_model_metrics_as_fractions(report):
    result = json.loads(report.to_json())
    assert {"version", "normalisation", "tokeniser", "stemmer", "features", "seed"} <= set(
        result["signature"]
    )
    assert result["pairs"] == 80
    assert list(result["models"]) == ["logistic", "bleu", "meteor", "wer", "chrf", "usual_winner"]
    assert all(0 <= m["low"] <= m["accuracy"] <= m["high"] <= 1 for m in result["models"].values())
    assert result["genres"][""]["models"]["chrf"]["accuracy"] is None
    assert report.to_frame()["accuracy"]["chrf"] == result["models"]["chrf"]["accuracy"]


def test_conclusion_lists_significantly_better_baselines():
    text = str(run_logistic_cv(make_pairs_table(300).assign(label="a"), folds=3))
    assert "Significantly behind: usual_winner." in text
    assert "not clearly better than chance" in text
