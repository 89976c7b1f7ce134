import shutil

import pytest


@pytest.fixture(scope="session")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="the extra `browser` is not installed")
    if not (executable := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def open_page(browser, tmp_path):
    """Yield a function that opens a result's page. Fail on any log, request or dialog event."""
    events, pages = [], []

    def open_result_page(result, width=1280):
        path = tmp_path / f"page{len(pages)}.html"
        result.to_html(path)
        # Bypass the Content Security Policy, which would mask an escaping bug.
        page = browser.new_page(viewport={"width": width, "height": 800}, bypass_csp=width == 1280)
        pages.append(page)
        for event in ("console", "pageerror", "dialog"):
            page.on(event, events.append)
        url = path.as_uri()
        page.on("request", lambda request: request.url == url or events.append(request.url))
        page.goto(url)
        return page

    yield open_result_page
    for page in pages:
        page.close()
    assert events == []
