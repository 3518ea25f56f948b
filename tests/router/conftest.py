"""The official clients and a browser. They are imported late, as a GPU machine may lack them."""

import shutil
from urllib.parse import urlsplit

import pytest


@pytest.fixture
def client(server):
    import openai

    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@pytest.fixture
def claude(server):
    import anthropic

    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def browser():
    """Real Chromium. It ends with each module, because its event loop would disturb async tests."""
    from playwright.sync_api import expect, sync_playwright

    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        pytest.skip("Chromium is not installed")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic"])


@pytest.fixture
def page(browser):
    """Fails the test if a script fails, the page calls a second host, or text became markup."""
    with browser.new_context(color_scheme="light") as context:
        context.set_default_timeout(60_000)
        page, errors, hosts = context.new_page(), [], set()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: hosts.add(urlsplit(request.url).netloc))
        yield page
        injected = page.locator("img:not([src^='data:image/'])").count()
        assert (errors, len(hosts - {""}), injected) == ([], 1, 0)
