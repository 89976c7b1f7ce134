"""The HTML reports of `compare` and `cv`, in headless Chromium."""

import numpy as np
import pandas as pd
import pytest

import nodeele
from support import JUDGED_PATH, fill_sheet, make_pairs_table, make_system_outputs, run_logistic_cv

XSS_PAYLOAD = "</script><img src=x onerror=alert(1)>"
SYSTEM, GENRE = "<b>50%_a&b$x^2$</b>", "</text><script>alert(2)</script>"


@pytest.fixture(scope="module")
def table():
    return pd.read_csv(JUDGED_PATH, sep="\t").drop(columns="label")


@pytest.fixture(scope="module")
def comparison(table):
    return nodeele.compare(table)


def get_segment_ids(page):
    return [
        text.replace("\u2068", "").replace("\u2069", "")
        for text in page.locator("#list .place").all_inner_texts()
    ]


def get_match_count(page):
    return int(page.inner_text("#count").split()[0].replace(",", "").replace("No", "0"))


@pytest.mark.parametrize("width", [1280, 360])
def test_headline_is_in_viewport_without_horizontal_overflow(open_page, comparison, width):
    report = run_logistic_cv(JUDGED_PATH, folds=3)
    for result in (report, comparison):
        page = open_page(result, width)
        assert page.inner_text("h1") == result.verdict
        chart_box = page.locator("header svg").bounding_box()
        assert chart_box["y"] + chart_box["height"] < 800
        page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert f"data:{result.to_dict()['signature']['data']}" in page.inner_text("footer")
    assert page.locator("#list article").count() == 20


def test_search_ignores_case_and_accents_and_matches_segment_ids(open_page, comparison):
    page, segments = open_page(comparison), comparison.segments
    texts = segments[["source", "reference", "translation_a", "translation_b"]].agg(
        " ".join, axis=1
    )
    page.fill("#search", "ΣΥΜΒΑΣ")
    assert get_match_count(page) == texts.str.lower().str.contains("σ[υύ]μβ[αά]σ").sum() > 1
    page.fill("#search", "no such words")
    assert get_match_count(page) == 0 and not get_segment_ids(page)
    name = f"{segments['doc_id'][7]}:{segments['seg_id'][7]}"
    page.fill("#search", f"#{name}")
    assert get_match_count(page) == 1 and segments["source"][7] in page.inner_text("#list")


def test_combined_filters_match_segments_table(open_page, comparison):
    page, segments = open_page(comparison), comparison.segments
    assert comparison.ranking.index[0] == segments["system_a"][0]
    page.select_option("#decision", "-1")
    selected = segments["winner"] == "b"
    assert get_match_count(page) == selected.sum()
    page.select_option("#genre", "legal")
    assert get_match_count(page) == (selected & (segments["genre"] == "legal")).sum()
    page.select_option("#decision", "")
    page.select_option("#document", segments.query("genre == 'legal'")["doc_id"].iloc[0])
    assert 0 < get_match_count(page) == len(get_segment_ids(page)) < 20
    for name in ("#genre", "#document"):
        page.select_option(name, "")
    page.select_option("#flag", "number")
    assert (
        get_match_count(page)
        == (segments["flags_a"] + segments["flags_b"]).str.contains("number:").sum()
    )
    assert page.locator("#list .flag").count() >= get_match_count(page) > 0
    assert page.locator("#pair").is_hidden() and page.locator("#human").is_hidden()


def test_browser_sorts_and_paginates_segments(open_page, comparison):
    page, segments = open_page(comparison), comparison.segments
    page.select_option("#order", "b")
    assert segments["source"][segments["p_nodeele"].idxmin()] in page.inner_text("#list article")
    assert "What drove it" in page.inner_text("#list article")
    segment_ids = get_segment_ids(page)
    while page.is_enabled("#next"):
        page.click("#next")
        segment_ids += get_segment_ids(page)
    assert len(set(segment_ids)) == len(segment_ids) == 120


def test_browser_shows_each_system_pair_with_human_labels(open_page):
    sources, references, outputs = make_system_outputs(worst=6, best=0, middle=3)
    pair_outputs = {name: outputs[name] for name in ("worst", "best")}
    sheet = fill_sheet(
        nodeele.sheet(sources, references, pair_outputs, size=15), pair_outputs, "worst"
    )
    result = nodeele.compare(sources, references, outputs, judged=sheet)
    page = open_page(result)
    labels = page.locator("#pair option").all_inner_texts()
    page.select_option("#pair", label=next(x for x in labels if "best" in x and "worst" in x))
    page.select_option("#human", "against")
    assert get_match_count(page) == 15
    selected = page.locator("#list .output", has_text="the humans' choice").locator("h4 bdi")
    assert set(selected.all_inner_texts()) == {"worst"}
    assert set(page.locator("#list .won h4 bdi").all_inner_texts()) == {"best"}


def test_html_injection_in_text_and_names_is_escaped(open_page):
    table = make_pairs_table(60).assign(
        system_a=SYSTEM, genre=[GENRE, "plain"] * 30, doc_id=XSS_PAYLOAD
    )
    for column in ("source", "reference", "translation_a", "translation_b"):
        table[column] = XSS_PAYLOAD + " <!--<script> " + table[column]
    table.loc[:3, "label"] = table["label"][:4].map({"a": "b", "b": "a"})
    for result in (run_logistic_cv(table, folds=3), nodeele.compare(table)):
        page = open_page(result)
        assert XSS_PAYLOAD in page.locator(".output .sentence").first.inner_text()
        assert page.locator("img").count() == 0
        assert page.locator("script").count() == 2 * isinstance(result, nodeele.Comparison)
        assert SYSTEM in page.locator("svg text").all_text_contents()
        assert GENRE in page.locator("td").all_text_contents()
    page.fill("#search", "onerror=alert(1)>")
    assert get_match_count(page) == 60


def test_browser_renders_highlights_and_text_direction(open_page):
    table = pd.DataFrame(
        {
            "lp": "en-he",
            "source": "IBM sold two big computers",
            "reference": "IBM מכרה שני מחשבים גדולים",
            "system": ["x", "y"],
            "translation": ["IBM מכרה שלושה מחשבים גדולים", "IBM sold computers"],
            "tokens": ["IBM מכרה של@@ ושה מחשבים גדולים", ""],
            "logprobs": ["-0.1 -3 -0.1 -9 -0.1 -0.1 -0.1", ""],
        }
    )
    page = open_page(nodeele.compare(table))
    hebrew, english = (
        page.locator(".output", has_text=t).locator(".sentence") for t in ("מכרה", "sold")
    )
    assert hebrew.locator(".differs").all_inner_texts() == ["שלושה"]
    assert hebrew.locator(".doubt").all_inner_texts() == ["מכרה"]
    assert hebrew.locator(".doubt-more").all_inner_texts() == ["שלושה"]
    assert [element.get_attribute("dir") for element in (hebrew, english)] == ["rtl", "ltr"]
    assert hebrew.get_attribute("lang") == "he"


def test_large_comparison_limits_dom_size(open_page):
    rng = np.random.default_rng(0)
    references = [f"line {n} {rng.integers(10**6)}" for n in range(3000)]
    outputs = {"old": [f"{text} x" for text in references], "new": references}
    page = open_page(nodeele.compare(references, references, outputs, allow_input_mismatch=True))
    page.fill("#search", "#2999")
    assert references[2998] in page.inner_text("#list")
    page.fill("#search", "")
    assert (
        get_match_count(page) == 3000
        and page.evaluate("document.querySelectorAll('*').length") < 2000
    )


def test_right_to_left_names_are_isolated(open_page):
    sources, references, outputs = make_system_outputs(**{"מנוע (2)": 1, "محرك": 5})
    page = open_page(nodeele.compare(sources, references, outputs))
    for selector in ("h1", "td:has-text(' vs ')"):
        names = page.locator(selector).first.locator("bdi")
        assert names.all_inner_texts() == list(outputs)
        assert names.nth(0).bounding_box()["x"] < names.nth(1).bounding_box()["x"]


def test_browser_renders_and_searches_all_references(open_page):
    page = open_page(
        nodeele.compare(make_pairs_table(5).assign(reference_2=["zzz", "", "", "", ""]))
    )
    page.fill("#search", "zzz")
    assert get_match_count(page) == 1 and "Reference 2" in page.inner_text("#list")
