"""The page in a real browser: what lights up, what opens, and what fills the first screen."""

import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from system_tools import require

import fusetrace as ft

WEIGHTS = [{"first": np.ones((128, 128)), "second": np.ones((128, 128))} for _ in range(40)]


def linear(x, w):
    return x @ w


def model(x, layers):
    for layer in layers:
        x = np.tanh(linear(x, layer["first"]))
        x = np.exp(linear(x, layer["second"]) / -1e3)
    return x


@pytest.fixture(scope="module")
def browser():
    require("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def show(browser, tmp_path):
    page, errors = browser.new_page(viewport={"width": 1400, "height": 800}), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))  # which is where the content policy complains

    def opened(view):
        view.save_html(tmp_path / "page.html")
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield opened
    page.close()
    assert not errors


def test_selecting_a_card_lights_up_all_its_repeats(show):
    page = show(ft.lower(model, np.ones((128, 128)), WEIGHTS))
    expect(page.locator("#groups article[data-group]")).to_have_count(2)
    page.locator("#groups article", has_text="exp").locator("dl").click()
    expect(page.locator("#memory .match")).to_have_count(40)
    expect(page.locator("#source .match")).to_contain_text(["return x @ w", "np.exp"])
    expect(page.locator("#optimized .match", has_text="tanh")).to_have_count(0)
    page.keyboard.press("Escape")
    expect(page.locator(".match")).to_have_count(0)


def test_selecting_a_line_and_opening_its_loops(show):
    page = show(ft.lower(model, np.ones((128, 128)), WEIGHTS[:2]))
    page.locator("#source [data-line]", has_text="np.exp").press("Enter")
    expect(page.locator("#optimized .match", has_text="= exp(")).to_have_count(2)
    (card := page.locator("#groups article.match")).locator("summary").click()
    expect(card.locator("pre")).to_contain_text("= exp(")


def test_a_long_signature_is_folded(show):
    page = show(ft.lower(model, np.ones((128, 128)), WEIGHTS))
    signature = page.locator("#optimized .row").first
    assert signature.bounding_box()["height"] < 80
    signature.locator("summary").click()
    assert signature.bounding_box()["height"] > 400


def test_each_pass_has_its_ir_as_text(show):
    def f(x):
        return np.sin(x).sum()

    f.__name__ = "<b>größe</b>"
    page = show(ft.lower(ft.grad(f), np.ones(1000)))
    for label, text in [("transpose", "scale("), ("lower", "for i < 1000"), ("vectorize (kernels)", "vector for")]:
        page.locator("#stage").select_option(label=label)
        expect(page.locator("#pass")).to_be_visible()
        expect(page.locator("#pass")).to_contain_text(text)
        expect(page.locator("#pass")).to_contain_text("<b>größe</b>")
    page.locator("#stage").select_option("traced")
    expect(page.locator(".ir:visible")).to_have_id("traced")


def test_a_profile_has_times(show):
    page = show(ft.profile(model, np.ones((128, 128)), WEIGHTS[:2]))
    expect(page.locator("#source [data-line]", has_text="x @ w").locator(".time")).to_contain_text("%")
    expect(page.locator("#groups article").first).to_contain_text("GFLOP/s")
