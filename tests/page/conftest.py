import shutil

import pytest


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 1200, "height": 600})
    page.set_default_timeout(60_000)
    errors = []
    page.on("pageerror", errors.append)
    yield page
    page.close()
    assert errors == []


@pytest.fixture
def expect():
    """Playwright is installed only for these tests, but every run collects them."""
    from playwright.sync_api import expect

    return expect
