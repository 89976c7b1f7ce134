"""Time the comparison page on 20,000 segments in Chromium, and take the README's picture.

    NODEELE_DATA=DIR python experiments/pages.py

It needs the extra `browser`, and chromium on the PATH.
"""

import shutil
import tempfile
import time
from pathlib import Path

import pandas as pd
from playwright.sync_api import sync_playwright
from public import DOCS_DIRECTORY, find_tables, format_markdown_table, publish_table

import nodeele
from nodeele.cli.commands import SAMPLE_DIRECTORY

SEGMENTS = 20_000
# From a change of a control until the next frame is drawn.
TIME_INPUT_SCRIPT = """async ([id, value]) => {
  const control = document.getElementById(id), started = performance.now();
  control.value = value;
  control.dispatchEvent(new Event("input", { bubbles: true }));
  await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  return performance.now() - started;
}"""
# One picture holds the top of the page and its first segment.
SCREENSHOT_STYLE = """section:not(#segments), footer, .segment + .segment, #pager { display: none }
#list, #segments { min-height: 0 !important; border: 0 !important; margin-top: 0 !important }"""
CHANGES = {
    "Searching for a word": ("search", "the"),
    "Filtering by the decision": ("decision", "1"),
    "Sorting": ("order", "close"),
}


def run_large_comparison() -> nodeele.Comparison:
    paths = list(find_tables("wmt23-mqm.zh-en").values())
    pairs = nodeele.read_corpus(paths).pairs.sample(SEGMENTS, random_state=0)
    outputs = {"old": pairs["translation_a"], "new": pairs["translation_b"]}
    texts = pairs["source"], pairs["references"].str[0], outputs
    return nodeele.compare(
        *texts, docs=pairs["genre"] + "\t" + pairs["doc_id"], language_pair="zh-en"
    )


def main() -> None:
    result = run_large_comparison()
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        path, started = Path(directory) / "page.html", time.perf_counter()
        result.to_html(path)
        seconds = {f"Writing its {path.stat().st_size / 1e6:.0f} MB": time.perf_counter() - started}
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, started = (
            browser.new_page(viewport={"width": 1120, "height": 900}),
            time.perf_counter(),
        )
        page.goto(path.as_uri())
        page.wait_for_selector("#list article")
        seconds["Opening it"] = time.perf_counter() - started
        # As long as it takes to read the verdict.
        page.wait_for_timeout(2000)
        seconds |= {
            name: page.evaluate(TIME_INPUT_SCRIPT, list(step)) / 1000
            for name, step in CHANGES.items()
        }

        sample = pd.read_csv(SAMPLE_DIRECTORY / "judged.tsv", sep="\t").drop(columns="label")
        nodeele.compare(sample).to_html(path)
        page.goto(path.as_uri())
        page.select_option("#flag", "*")
        page.add_style_tag(content=SCREENSHOT_STYLE)
        page.locator(".nodeele").screenshot(path=DOCS_DIRECTORY / "comparison.png")
    rows = [[name, f"{value:.2f}"] for name, value in seconds.items()]
    publish_table("page-timings", format_markdown_table(["", "Seconds"], rows))


if __name__ == "__main__":
    main()
