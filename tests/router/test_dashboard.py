"""What the dashboard shows in a real browser, and whether that is true."""

import re
import signal
from datetime import datetime, timedelta

import pytest
import transformers
from playwright.sync_api import expect

from tests.support.adapters import make_adapter
from tests.support.dashboard import (
    MARKUP,
    NAME,
    PHONE,
    button,
    card,
    command,
    open_last_crash,
    press,
    tab_to,
    too_wide,
    visit,
)
from tests.support.models import make_reciter
from tests.support.server import Server, completion

pytestmark = pytest.mark.xdist_group("dashboard")

TIME = r"[\d.]+ m?s"
FOREVER = 1_000_000  # tokens, which a command streams at 100 a second


# Models


def test_figures_are_live_and_a_crash_reads_as_a_story(page, server, faulty):
    server.use(**{NAME: faulty.entry(memory_fraction=0.25, max_num_seqs=1, aliases=["alias"])})
    faulty.plan(delay=0.03)
    stream = server.stream(NAME, max_tokens=8000).started()
    waiting = [server.stream(NAME) for _ in range(2)]
    pid = server.pid(NAME)
    visit(page, server)
    model = card(page, NAME)
    expect(model.locator("dd:visible")).to_contain_text([str(faulty.folder), "alias", f"pid {pid}"])
    bar, share = (page.locator(each).bounding_box()["width"] for each in (".bar", ".share"))
    assert share == pytest.approx(bar / 4, abs=1)
    assert 0 < page.locator(".share > div").bounding_box()["width"] < share
    expect(model.locator(".waiting")).to_have_text("2 waiting")
    for each in waiting:
        each.leave()
    expect(model.locator(".throughput .now")).to_have_text(re.compile(r"^[1-9]"))
    expect(model.locator(".latency .now")).to_have_text(re.compile(TIME))
    expect(model.locator(".waiting")).to_have_text("0 waiting")

    faulty.plan(delay=0.03, stage="decode", form="exception", times=1)
    model.locator(".throughput .crash-mark").last.click()
    story = page.get_by_role("dialog")
    expect(story.locator(".died")).to_contain_text(re.compile(rf"pid {pid}\b.*held 1 request\."))
    expect(story.locator(".cause")).to_contain_text("AssertionError: the planned fault")
    expect(story.locator(".output")).to_contain_text("about to fail")
    expect(story.locator(".wait")).to_have_text(re.compile(f"ready after {TIME}.*was {TIME}"))
    expect(story.locator(".fate")).to_have_text(re.compile(f"went on after {TIME}, and is still"))
    stream.leave()
    expect(story.locator(".fate")).to_contain_text("until its client left")
    page.keyboard.press("Escape")
    expect(story).to_be_hidden()
    expect(model.locator(".restarts")).to_have_text("1 restart")
    expect(model.locator(".error")).to_be_hidden()  # the engine is back

    page.mouse.move(0, 0)
    expect(model.locator(".throughput .scale")).to_have_text(re.compile(r"peak \d"))
    expect(model.locator(".memory .scale")).to_have_text("share 2.5 GiB")
    for chart in ("throughput", "latency", "memory"):
        expect(model.locator(f".{chart} .line")).to_have_attribute("d", re.compile(r"^M[\d. LM]+$"))
    model.locator(".memory .plot").hover(position={"x": 5, "y": 5})
    expect(model.locator(".memory .title")).to_have_text(re.compile(r"\d:\d\d:\d\d"))

    last = server.get("/admin/history").json["models"][0]["samples"][-1]["clock"]
    newer = server.get(f"/admin/history?after={last}").json["models"][0]["samples"]
    assert [sample for sample in newer if sample["clock"] <= last] == []
    assert server.get("/admin/history?after=noon").status == 400


@pytest.mark.slow
def test_a_story_names_the_culprit_and_says_that_the_bystander_finished(page, server, faulty):
    server.use(m=faulty.entry(record_prompts=True))
    faulty.plan(delay=0.02, stage="prefill", form="segfault", poison=True)
    bystander = server.stream("m", max_tokens=150).started()
    poison = completion("m", f"{MARKUP}<poison>")
    assert server.post("/v1/completions", poison, headers={"X-Request-Id": "bad"}).status == 422
    assert bystander.text()
    visit(page, server)
    button(page, "Report of the crash of m").nth(1).click()  # the last crash is that of the replay
    story = page.get_by_role("dialog")
    expect(story.locator(".verdict")).to_contain_text("crashes the engine: request bad.")
    expect(story.locator(".kind")).to_have_text(["finished", "convicted"])
    expect(story.locator(".fate")).to_contain_text(["finished with 150 tokens", "status 422"])
    expect(story.locator(".prompt").last).to_contain_text(MARKUP)


@pytest.mark.slow
def test_adapters_shared_weights_and_warnings_show_under_their_model(page, server, tiny, tmp_path):
    make_adapter(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tiny))
    server.use(
        m={"model": tiny, "replicas": 2, "adapters": {NAME: tmp_path}},
        greedy=command("--worker", memory_fraction=0.01),
    )
    visit(page, server)
    expect(card(page, "m").locator(".adapters")).to_have_text(NAME)
    expect(card(page, "m").locator(".engines span")).to_have_count(2)
    expect(card(page, "m").locator(".weights")).to_contain_text("shared by 2 engines")
    expect(card(page, "greedy").locator(".warning")).to_contain_text("past its share")
    page.get_by_role("combobox", name="Model").select_option(label=f"{NAME} (adapter of m)")
    page.get_by_label("Message").fill("Hi")
    with page.expect_request("**/chat/completions") as sent:
        page.keyboard.press("Enter")
    assert (sent.value.post_data_json["model"], sent.value.response().status) == (NAME, 200)


@pytest.mark.slow
def test_the_keyboard_alone_drives_the_buttons_and_the_theme(page, server):
    server.use(**{NAME: command()})
    visit(page, server)
    for verb, state in (("Unload", "unloaded"), ("Load", "ready")):
        press(page, f"{verb} {NAME}")
        expect(page.locator(".state")).to_have_text(state)
    press(page, f"Reload {NAME}")
    expect(page.locator("#timeline li").first).to_contain_text("reloaded")
    expect(button(page, f"Reload {NAME}")).to_be_focused()

    expect(page.locator("body")).to_have_css("background-color", "rgb(244, 245, 247)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(18, 21, 26)")
    press(page, "Light or dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(244, 245, 247)")


def test_a_model_that_is_unloaded_shows_as_draining_and_then_cannot_be_reloaded(page, server):
    server.use(m=command(queue_timeout=0.1))
    stream = server.stream("m", max_tokens=FOREVER).started()
    visit(page, server)
    button(page, "Unload m").click()
    expect(page.locator(".state")).to_have_text("draining")
    assert "which is draining" in server.complete("m").message
    stream.leave()
    expect(page.locator(".state")).to_have_text("unloaded")
    expect(button(page, "Reload m")).to_be_disabled()
    expect(button(page, "Load m")).to_be_enabled()


@pytest.mark.slow
def test_a_failed_models_tries_share_two_lines_of_the_timeline(page, server):
    server.use()
    assert server.apply({"hopeless": command("--bad-flag")}).status == 422
    visit(page, server)
    expect(page.locator(".state")).to_have_text("failed")
    expect(card(page, "hopeless").locator(".error")).to_contain_text("exited with code 1")
    lines = page.locator("#timeline li", has_text="hopeless")
    expect(lines.locator(".repeats:visible")).to_have_text(["5 times"])
    button(page, "Load hopeless").click()
    expect(lines.locator(".repeats:visible")).to_have_text(["2 times", "10 times"])
    kinds = lines.locator(".kind").all_text_contents()
    assert (kinds.count("crashed"), kinds.count("failed")) == (1, 1)
    expect(open_last_crash(page, "hopeless").locator(".died")).to_contain_text("it was loading")


def test_all_of_it_fits_a_phone_and_so_does_yesterdays_crash(page, server):
    name = "an-organisation/" + "a-long-name" * 4
    server.use(**{name: command(aliases=["x" * 70])})
    server.signal(name)
    page.set_viewport_size(PHONE)
    page.clock.set_fixed_time(datetime.now() + timedelta(days=1))
    visit(page, server)
    button(page, f"Unload {name}").scroll_into_view_if_needed()
    expect(card(page, name).locator(".name")).to_be_in_viewport(ratio=1)
    expect(button(page, f"Unload {name}")).to_be_in_viewport(ratio=1)
    crash = page.locator("#timeline li", has_text="SIGKILL").first
    expect(crash.locator("time")).to_contain_text(",")  # which follows its date
    assert crash.locator(".text").bounding_box()["height"] < 30
    page.get_by_text("Settings").click()
    assert too_wide(page) == []
    open_last_crash(page, name)
    assert too_wide(page) == []


def test_the_keyboard_alone_chats_with_a_model_whose_context_is_small(page, server, tmp_path):
    server.use(m={"model": make_reciter(tmp_path, ["<b>", MARKUP]), "max_model_len": 512})
    visit(page, server)
    tab_to(page, page.get_by_label("Message"))
    page.keyboard.type(f"{MARKUP}\n")
    expect(page.locator(".note")).to_contain_text("m · 3 tokens in")
    expect(page.locator(".user, .content")).to_have_text([MARKUP, f"<b>{MARKUP}"])


# The file


def test_a_broken_file_shows_when_it_is_saved_and_goes_when_it_is_fixed(page, server, monkeypatch):
    monkeypatch.setitem(server.settings, "watch", True)
    server.use()
    page.set_viewport_size(PHONE)
    visit(page, server)
    server.path.write_text(f"{MARKUP}: 1\nmodels: {{}}")
    expect(page.get_by_role("alert")).to_contain_text(f"unknown key '{MARKUP}'")
    page.get_by_text("Settings").scroll_into_view_if_needed()
    expect(page.get_by_text("File refused")).to_be_in_viewport()
    monkeypatch.undo()
    server.write({})
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.get_by_text("File refused")).to_be_hidden()


@pytest.mark.slow
@pytest.mark.parametrize("broken", [{MARKUP: 1}, {"model": f"./{MARKUP}"}], ids=["file", "edit"])
def test_the_error_of_a_refused_reload_goes_when_the_file_is_put_back(page, server, broken):
    server.use(m=command())
    visit(page, server)
    server.write({"m": broken})
    button(page, "Reload the file").click()
    for place in ("#outcome", "#config-error"):
        expect(page.locator(place)).to_contain_text(MARKUP)
    assert server.apply({"m": command()}).status == 200
    expect(page.locator("#config-error")).to_be_hidden()
    assert page.locator(".error:visible").all_text_contents() == []


# The router


def test_a_router_that_stops_is_plain_to_see_and_no_error_outlasts_its_return(page, tmp_path):
    page.set_viewport_size(PHONE)
    with Server(tmp_path, {"m": command()}) as server:
        stream = server.stream("m", max_tokens=FOREVER).started()
        visit(page, server)
        page.get_by_text("Settings").scroll_into_view_if_needed()
        assert page.evaluate("scrollY") > 0
        server.process.send_signal(signal.SIGTERM)
        expect(page.locator(".state")).to_have_text("draining")
        expect(page.get_by_text("The router is stopping")).to_be_in_viewport()
        stream.leave()
        expect(page.get_by_text("The router does not answer")).to_be_in_viewport()
        expect(page.locator(".state")).to_have_text("unknown")
        for name in ("Reload m", "Load m", "Unload m", "Send"):
            expect(button(page, name)).to_be_disabled()
        expect(button(page, "Reload the file")).to_be_hidden()
    with Server(tmp_path, {"m": command()}, port=int(server.url.rpartition(":")[2])):
        expect(page.locator(".state")).to_have_text("ready")
        expect(page.locator("#notice, .error").locator("visible=true")).to_have_count(0)


@pytest.mark.slow
def test_a_button_that_finds_the_router_gone_leaves_no_error_of_its_own(page, tmp_path):
    with Server(tmp_path, {"m": command()}) as server:
        server.until("m", state="ready")
        visit(page, server)

        def kill_first(route):
            server.process.kill()
            server.process.wait()
            route.continue_()

        page.route("**/unload", kill_first)
        button(page, "Unload m").click()
        expect(button(page, "Unload m")).to_have_attribute("aria-busy", "false")
        expect(page.locator("#connection")).to_have_text("Offline")
        assert "fetch" not in page.locator("body").inner_text()
        assert page.locator(".error:visible").all_text_contents() == []
