"""The HTML page of `explain`, in a real browser."""

import shutil

import jax
import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import jtile as jt

HOSTILE = '</pre></svg><img src=x onerror="document.title=1">&amp;'
CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")


def attend(x, w, lengths):
    hidden = jt.relu(x @ w)

    def row(i, out):
        valid = hidden[i, : jt.read(lengths, i)]
        return out.at[i].set(jt.cond(i % 2, lambda: jt.softmax(valid), lambda: valid))

    rows = jt.loop(0, x.shape[0], row, jt.zeros_like(hidden), name=HOSTILE)
    return jt.loop(0, 3, lambda _, y: y * y, jt.sum(rows, 0), unroll=2)


attend.__name__ = HOSTILE


@pytest.fixture(scope="module")
def plan():
    x, w = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(256, 128), (128, 512)])
    return jt.kernel(attend).explain(x, w, np.zeros(256, np.int32))


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture
def page(browser, plan, tmp_path):
    plan.to_html(tmp_path / "plan.html")
    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(url := (tmp_path / "plan.html").as_uri())
    yield page
    assert requests == [url]


def test_names_stay_text(page):
    assert page.title() == page.inner_text("h1") == page.inner_text("td >> nth=0") == HOSTILE
    assert page.locator("img, script").count() == 0


def test_each_pass_shows_beside_the_source(page, plan):
    assert "hidden = jt.relu(x @ w)" in page.inner_text("#source")
    for title in plan.stages:
        page.locator(".stages").get_by_text(title, exact=True).click()
        shown = page.locator(".stages pre:visible")
        assert shown.inner_text() == str(plan.stages[title])
    source, jaxpr = page.locator("#source").bounding_box(), shown.bounding_box()
    assert source["x"] + source["width"] <= jaxpr["x"]


def test_kernels_open_to_their_code(page, plan):
    assert page.locator("svg rect").count() == len(plan.kernels) > 1
    assert page.locator("svg rect.mixed").count() == 1
    assert page.locator("svg path").count() == sum(len(kernel.after) for kernel in plan.kernels) > 0
    page.click("summary >> nth=0")
    pallas, assembly = page.locator("details[open] pre").all_inner_texts()
    assert "matmul" in pallas
    assert "tile:" in assembly


def test_loops_show_their_ranks_and_reasons(page):
    table = page.inner_text("table")
    assert "rank 1: 2 path(s)" in table
    assert "rank 2: 1 path(s)" in table
    assert "sequential: carry 0 is used whole" in table


def test_the_page_shows_inline_in_a_notebook(page, plan):
    page.set_content(f"<h1>notebook</h1>{plan._repr_html_()}")
    assert page.frame_locator("iframe").locator("h1").inner_text() == HOSTILE
    assert page.locator("h1").count() == 1
