"""The report, in headless Chromium."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import draw, run
from playwright.sync_api import sync_playwright

import kronfusion

HOSTILE = ["</script>", "</svg><b>", "<img src=x>", "\"&amp;'{{", *(f"c{index}" for index in range(16))]


@pytest.fixture(scope="module")
def browser():
    found = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    assert found, "these tests need Chromium on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found)


def opened(browser, name):
    """The page, once it is known to load nothing else and to report no error."""
    page, events, address = browser.new_page(), [], Path(name).resolve().as_uri()
    page.on(
        "request", lambda request: request.url == address or request.url.startswith("data:") or events.append(request)
    )
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda what: events.append(what))
    page.goto(address, wait_until="networkidle")
    assert events == [] and page.locator("script, img, a:not([href^='#'])").count() == 0
    return page


def test_groups_problems_and_hostile_text(browser):
    x = draw((20, 6), 401)[:, np.random.default_rng(0).permutation(20)]
    keys = {"<i>site": ["</h2>north"] * 200 + ["south"] * 200 + ["tiny"]}
    kronfusion.write_parquet(x, "x.parquet", names=["<u>channel", "time"], labels=[HOSTILE, range(6)], keys=keys)
    backwards = """SELECT "<i>site", flip_flop(x) AS model FROM 'x.parquet' GROUP BY 1 ORDER BY 1 DESC"""
    kronfusion.sql(f"COPY ({backwards}) TO 'models.parquet'")
    run("report", "models.parquet", "--output", "report.html", "--title", "</title><s>")
    page = opened(browser, "report.html")

    assert page.title() == "</title><s>" and page.locator("i, u, s").count() == 0
    assert page.locator("h2").all_text_contents() == [f"<i>site = {site}" for site in ("</h2>north", "south", "tiny")]
    assert "problem: " in page.locator("article").last.text_content()
    assert page.locator(".map svg image").count() == page.locator(".graph svg").count() == 4
    for figure in (".map", ".graph"):
        assert set(HOSTILE) <= {text.strip() for text in page.locator(figure).first.locator("text").all_text_contents()}
    edge = kronfusion.load("models.parquet", where="\"<i>site\" = '</h2>north'").edges(0).to_pylist()[0]
    first = page.locator("tr").first.text_content()
    assert edge["source"] in first and edge["target"] in first and f"{edge['partial_correlation']:+.3f}" in first

    run("report", "models.parquet", "--output", "south.html", "--where", "\"<i>site\" = 'south'")
    assert opened(browser, "south.html").locator("article").count() == 1


def test_a_notebook_shows_the_same_view_with_the_penalty_path(browser, x):
    fitted = kronfusion.TeraLasso().fit(x)
    fitted.report("report.html", title=repr(fitted))
    view = fitted._repr_html_()
    assert view == fitted._repr_mimebundle_()["text/html"] and view in Path("report.html").read_text()
    assert opened(browser, "report.html").locator(".path circle").count() == len(fitted.model_[0][0]["path"])
    assert "<svg" not in kronfusion.TeraLasso()._repr_html_()


def test_a_large_mode_stays_a_small_page(browser):
    run("simulate", "--shape", "2000,1", "-n", "1", "--output", "x.parquet", "--model", "model.parquet")
    run("report", "model.parquet", "--output", "report.html")
    page = opened(browser, "report.html")
    assert Path("report.html").stat().st_size < 2e6 and 20 < page.locator(".graph text").count() <= 70
    assert "No edges" in page.locator("section").last.text_content()
