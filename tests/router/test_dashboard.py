"""The dashboard in real Chromium, which must be on PATH."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.models import make_reciter

MARKUP = "<img src=x onerror=alert(1)>"
PRECEDING = 2  # the DOM's bit for it
NAME = f"a/{MARKUP}"


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        pytest.skip("Chromium is not installed")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic"])


@pytest.fixture
def page(browser, server):
    """Fails the test if a script fails, the page calls another host, or text became markup."""
    with browser.new_context(color_scheme="light") as context:
        page, trouble, url = context.new_page(), [], server.url
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("request", lambda r: r.url.startswith(url) or trouble.append(r.url))
        yield page
        assert (trouble, page.locator("img").count()) == ([], 0)


def tab_to(page, target):
    for _ in range(page.locator("button").count() + 10):  # each earlier crash has left a button
        place = target.evaluate("e => document.activeElement.compareDocumentPosition(e)")
        if not place:
            return
        page.keyboard.press("Shift+Tab" if place & PRECEDING else "Tab")
    raise AssertionError("the keyboard does not reach it")


def press(page, name):
    tab_to(page, page.get_by_role("button", name=name, exact=True))
    page.keyboard.press("Enter")


def test_it_shows_live_figures_and_a_crash_opens_its_report(page, server, faulty):
    server.use(**{NAME: faulty.entry(memory_fraction=0.25, max_num_seqs=1)})
    page.goto(server.url)
    expect(page.locator("#models .name")).to_have_text(NAME)
    bar, share = (page.locator(each).bounding_box()["width"] for each in (".bar", ".share"))
    assert share == pytest.approx(bar / 4, abs=1)
    assert 0 < page.locator(".share > div").bounding_box()["width"] < share

    streams = [server.stream(NAME, max_tokens=8000) for _ in range(3)]
    expect(page.locator(".waiting")).to_have_text("2")
    expect(page.locator(".rate")).not_to_have_text("0")
    expect(page.locator(".first-token")).to_contain_text("s")
    faulty.plan(delay=0.005, stage="decode", form="exception", times=1)
    expect(page.locator(".restarts")).to_have_text("1")
    for stream in streams:
        stream.leave()
    press(page, f"Report of the crash of {NAME}")
    expect(page.get_by_role("dialog")).to_contain_text("AssertionError: the planned fault")
    expect(page.get_by_role("dialog")).to_contain_text("about to fail")
    page.keyboard.press("Escape")
    expect(page.get_by_role("dialog")).to_be_hidden()


def test_the_keyboard_alone_drives_the_buttons_the_chat_and_the_theme(page, server, tmp_path):
    server.use(**{NAME: make_reciter(tmp_path, ["<b>", MARKUP])})
    page.goto(server.url)
    expect(page.locator(".state")).to_have_text("ready")
    for verb, state in (("Unload", "unloaded"), ("Load", "ready")):
        press(page, f"{verb} {NAME}")
        expect(page.locator(".state")).to_have_text(state)
    press(page, f"Reload {NAME}")
    expect(page.locator("#timeline li").first).to_contain_text("reloaded")
    expect(page.get_by_role("button", name=f"Reload {NAME}")).to_be_focused()

    tab_to(page, page.get_by_label("Message"))
    page.keyboard.type(f"{MARKUP}\n")
    expect(page.locator("#conversation p")).to_have_text([MARKUP, f"<b>{MARKUP}"])

    server.write({NAME: f"./{MARKUP}"})
    press(page, "Reload the file")
    for place in ("#outcome", "#models .error"):
        expect(page.locator(place)).to_contain_text(f"{MARKUP} does not exist")

    expect(page.locator("body")).to_have_css("background-color", "rgb(244, 245, 247)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(18, 21, 26)")
    press(page, "Light or dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(244, 245, 247)")


def test_with_keys_it_asks_for_each_and_shows_neither(page, server, tmp_path):
    server.use(m=make_reciter(tmp_path, ["Hello"]))
    with server.keyed(api_keys=["user-secret"], admin_keys=["root-secret"]):
        page.goto(server.url)
        expect(page.get_by_label("Admin key")).to_be_focused()
        page.keyboard.type("user-secret\n")
        expect(page.locator("#connection")).to_have_text("That is not an admin key.")
        expect(page.locator("main")).to_be_hidden()
        page.keyboard.type("root-secret\n")
        page.get_by_label("Message").fill("Hi")
        page.keyboard.press("Enter")
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type("user-secret\n")
        expect(page.locator("#conversation .assistant")).to_have_text("Hello")
        assert "-secret" not in page.content() + page.url


def test_a_banner_shows_a_refused_edit_until_it_is_fixed(page, server):
    server.use()
    page.goto(server.url)
    server.path.write_text(f"{MARKUP}: 1\nmodels: {{}}")
    server.post("/admin/reload")
    expect(page.get_by_role("alert")).to_contain_text(f"unknown key '{MARKUP}'")
    server.apply({})
    expect(page.get_by_role("alert")).to_be_hidden()


def test_an_engines_warnings_show_under_its_model(page, server, tiny):
    server.use(m={"model": tiny})

    def with_warning(route):
        overview = route.fetch().json()
        overview["models"][0]["engines"][0]["warnings"] = [MARKUP]
        route.fulfill(json=overview)

    page.route("**/admin/overview", with_warning)
    page.goto(server.url)
    expect(page.locator("#models .warning")).to_have_text(f"Warning: {MARKUP}")
    page.unroute_all(behavior="ignoreErrors")
