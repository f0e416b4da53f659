import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import PATIENCE_SECONDS, network_lock

expect.set_options(timeout=PATIENCE_SECONDS * 250)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or pytest.skip("no chromium; .ci/run installs it")
    with network_lock(changing=False), sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser, server):
    """Fails on any console error not in `page.foreseen`, and on any request to another host."""
    context = browser.new_context(base_url=server.url)
    context.set_default_timeout(PATIENCE_SECONDS * 250)
    page, errors, requests = context.new_page(), [], []
    page.foreseen = []
    page.on("console", lambda said: said.type == "error" and errors.append(said.text))
    page.on("pageerror", lambda error: errors.append(error.stack))
    page.on("dialog", lambda dialog: errors.append(dialog.message))
    context.on("request", lambda request: requests.append(request.url.removeprefix("blob:")))
    yield page
    context.close()
    assert not [error for error in errors if not any(text in error for text in page.foreseen)]
    assert {urlsplit(url).netloc for url in requests} == {urlsplit(server.url).netloc}
