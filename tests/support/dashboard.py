"""Ways to find and drive the parts of the dashboard in a browser."""

import sys

from playwright.sync_api import expect

from tests.support import other_server

MARKUP = "<img src=x onerror=alert(1)>"
NAME = f"a/{MARKUP}"
PHONE = {"width": 390, "height": 700}
_PRECEDING = 2  # the DOM's bit for it


def command(*arguments, **settings):
    """The entry of a model that starts at once, because a small other server is its engine."""
    words = [sys.executable, other_server.__file__, "127.0.0.1", "{port}", *arguments]
    return {"model": other_server.NAME, "command": words, "memory_fraction": 0.25} | settings


def visit(page, server):
    page.goto(server.url)
    expect(page.locator("#connection")).to_have_text("Live")


def card(page, model):
    return page.get_by_role("article", name=model, exact=True)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def open_last_crash(page, model):
    button(page, f"Report of the crash of {model}").first.click()
    expect(page.locator("#story")).to_be_visible()
    return page.get_by_role("dialog")


def tab_to(page, target):
    for _ in range(page.locator("button").count() + 10):  # each earlier crash has left a button
        place = target.evaluate("e => document.activeElement.compareDocumentPosition(e)")
        if not place:
            return
        page.keyboard.press("Shift+Tab" if place & _PRECEDING else "Tab")
    raise AssertionError("the keyboard does not reach it")


def press(page, name):
    """Presses a button with the keyboard alone."""
    expect(button(page, name)).to_be_enabled()
    tab_to(page, button(page, name))
    page.keyboard.press("Enter")


def too_wide(page):
    """Returns the visible elements that reach past the side of the screen."""
    return page.evaluate(
        """() => [...document.querySelectorAll("body *")]
            .filter((e) => e.checkVisibility() && e.getBoundingClientRect().right > innerWidth)
            .map((e) => e.outerHTML.slice(0, 80))"""
    )
