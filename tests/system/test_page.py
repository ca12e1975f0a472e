"""The page in real Chromium. Any console error or outside request fails a test."""

import subprocess
import sys

import pytest
from playwright.sync_api import expect

import otel_rl_trace as rl
from otel_rl_trace import refit
from otel_rl_trace.viewer import start_trace_viewer
from support.common import BIG_UID, XTUNER_FILES, State
from support.pages import VIEWS, visit
from support.programs import running

DEMO_PARTS = {
    "now": ["completed"],
    "steps": ["Time in each step", "Exposed time", "engine.generate", "rollouts in the order"],
    "hotspots": ["Stages", "Slowest rollouts", "engine.generate", "judger.judge"],
    "rollout": ["Find a rollout", "next-token:"],
    "refit": ["Versions", "rank by stage", "wire_transfer"],
    "timeline": ["The run over time", "rollouts in flight", "mean reward"],
}
THOROUGH_JOBS = {"slow-rank", "slow-judge"}


@pytest.mark.parametrize(
    ("fault", "view", "culprit"),
    [
        ("hang", "now", "in engine.generate"),
        ("crash", "now", "is dead"),
        ("slow-rank", "now", "waited for rank 1"),
        ("slow-judge", "steps", "judger.judge held the steps up most"),
    ],
)
def test_each_of_the_demos_faults_is_on_the_first_screen(page, faulty, fault, view, culprit):
    with start_trace_viewer(faulty(fault)) as viewer:
        page.goto(f"{viewer.url}/#/{view}")
        expect(page.locator(".findings li", has_text=culprit).first).to_be_in_viewport()
        shown = {name: visit(page, name) for name in VIEWS}
        assert {name: [part for part in DEMO_PARTS[name] if part not in shown[name]] for name in VIEWS} == {
            name: [] for name in VIEWS
        }
        page.close()


@pytest.mark.thorough
def test_xtuners_files_under_a_path_prefix_with_every_scope(page):
    with start_trace_viewer(XTUNER_FILES, trace_url="http://127.0.0.1:1/jaeger") as viewer:
        page.goto(viewer.url + "/user/me/proxy")
        for scope, completed in (("latest", "6"), ("9", "14"), ("all", "20")):
            page.wait_for_selector("main[data-view]")
            page.select_option("#scope", scope)
            assert ["No refits" in visit(page, name) for name in reversed(VIEWS)] == [False, True] + [
                False
            ] * 4
            expect(page.locator(".tiles b").nth(1)).to_have_text(completed)
        page.keyboard.press("/")
        page.keyboard.type("54522624362964455352921663980721348795\n")
        expect(page.locator("main h2").first).to_contain_text("gsm8k:54522624362964455352921663980721348795")
        assert page.locator("a[target]").get_attribute("href").startswith("http://127.0.0.1:1/jaeger/trace/")
        page.close()


def test_a_live_page_fills_in_and_keeps_zoom_selection_and_scroll(page, configure, folder):
    def rollouts(uids):
        for uid in uids:
            with rl.trace_span(State(uid), "generate", train_step=0, timestamp_s=1000, elapsed_s=1 + uid % 7):
                pass

    with start_trace_viewer(folder, refresh_interval_s=0.1) as viewer:
        page.goto(viewer.url + "/#/steps")
        expect(page.locator(".empty")).to_contain_text("OTEL_RL_TRACE_ENABLED=1")
        configure()
        rollouts(range(300))
        canvas = page.locator("canvas")
        expect(canvas).to_have_attribute("data-window", "0.0000 7.0000")
        for key in ("+", "ArrowLeft", "End", "ArrowUp"):
            canvas.press(key)
        expect(page.locator(".readout")).to_contain_text("gsm8k:")
        page.evaluate("scrollTo(0, 200)")
        rollouts([301])
        expect(page.locator("main")).to_contain_text("301 rollouts")
        expect(canvas).to_have_attribute("data-window", "0.8750 4.2000")
        expect(canvas).to_be_focused()
        assert page.evaluate("scrollY") == 200
        canvas.press("Enter")
        expect(page.locator("main")).to_contain_text("Attempt 1, step 0")
    expect(page.locator("#status")).to_contain_text("Disconnected")
    expect(page.locator("main")).to_contain_text("Attempt 1")
    page.close()
    page.trouble = [line for line in page.trouble if "net::ERR_" not in line]


def test_markup_stays_text_and_a_128_bit_uid_is_exact_in_the_static_page(
    page, configure, folder, cli, tmp_path
):
    nasty = "</script><!--<img src=x onerror=alert(1)>$nonce"
    configure(run_id=nasty)
    with rl.trace_step(1):
        with (
            pytest.raises(ValueError),
            rl.trace_span([State(BIG_UID, nasty), State(BIG_UID + 1, nasty)], nasty, **{nasty: nasty}),
        ):
            raise ValueError(nasty)
        refit.RefitTimingRecorder(backend=nasty, version=nasty).finish()
    rl.close_trace()
    cli("view", folder, "-o", tmp_path / "run.html")
    page.goto((tmp_path / "run.html").as_uri())
    expect(page.locator("#status")).to_contain_text(nasty)
    assert all(nasty in visit(page, name) for name in VIEWS[1:5])
    page.fill("#search", str(BIG_UID + 1))
    page.press("#search", "Enter")
    expect(page.locator("main h2").first).to_contain_text(f"{nasty}:{BIG_UID + 1}")
    page.click("summary")
    expect(page.locator("details dt", has_text=nasty)).to_be_visible()
    assert page.locator("img").count() == 0
    page.fill("#search", "404")
    page.press("#search", "Enter")
    expect(page.locator("main")).to_contain_text("not in the snapshot")


def test_a_stage_has_one_colour_and_the_theme_switches(page):
    def colour():
        return (
            page.locator(".stage", has_text="xtuner.judger.judge")
            .first.locator("i")
            .evaluate("e => e.style.background")
        )

    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    with start_trace_viewer(XTUNER_FILES) as viewer:
        page.goto(viewer.url)
        on_now, light = colour(), background()
        visit(page, "hotspots")
        page.click("#theme")
        assert colour() == on_now and background() != light
        page.close()


@pytest.mark.thorough
def test_demo_view_opens_on_the_running_demo(page, folder):
    command = [
        sys.executable,
        "-m",
        "otel_rl_trace",
        "demo",
        "--view",
        "--steps",
        "2",
        "--output-dir",
        folder,
    ]
    with running(command, stdout=subprocess.PIPE, text=True, env={"PATH": "/usr/bin:/bin"}) as demo:
        page.goto(demo.stdout.readline().split()[-1])
        expect(page.locator("#status")).to_contain_text("Live")
        assert any("until you press Ctrl-C" in line for line in demo.stdout)
        expect(page.locator("#status")).to_contain_text("Ended")
        page.close()


def test_a_transcript_is_shown_as_text_beside_its_waterfall(page, configure, folder):
    configure(transcripts=True)
    with rl.trace_span(State(7), "rollout", train_step=0):
        rl.trace_transcript(None, [{"role": "assistant", "content": "<img src=x onerror=alert(1)>"}])
    rl.close_trace()
    with start_trace_viewer(folder) as viewer:
        page.goto(f"{viewer.url}/#/rollout?id=7")
        text = page.locator("dd", has_text="<img src=x onerror=alert(1)>")
        expect(text).to_be_in_viewport()
        waterfall = page.locator("section", has_text="Attempt 1").bounding_box()
        assert text.bounding_box()["x"] > waterfall["x"] + waterfall["width"]
        page.close()


def test_the_theme_outlasts_a_reload(page):
    with start_trace_viewer(XTUNER_FILES) as viewer:
        page.goto(viewer.url)
        page.click("#theme")
        page.reload()
        expect(page.locator("html")).to_have_attribute("data-theme", "dark")
        page.close()
