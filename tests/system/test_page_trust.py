"""The page in real Chromium: never falsely calm, whole, and within reach of the keyboard."""

import itertools
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from otel_rl_trace.viewer import start_trace_viewer
from support.common import DATA, tracing_on
from support.pages import alarm, calm, shown, viewing, visit
from support.programs import running
from support.runs import long_run, restarted_run
from support.scripted import Script
from support.watching import hung_run

WORKER = """
import sys, time, otel_rl_trace as rl
with rl.trace_span({"uid": 7}, "engine", train_step=0):
    print(flush=True)
    time.sleep(300)"""
DRIVER = """
import itertools, time, otel_rl_trace as rl
for step in itertools.count():
    with rl.trace_step(step), rl.trace_span({"uid": 100 + step}, "judge"):
        time.sleep(0.5)"""


def tab_stops(page):
    return page.evaluate(
        """[...document.querySelectorAll("main :is(a[href], button, summary, canvas)")]
            .filter((each) => each.tabIndex >= 0).length"""
    )


class TestNeverFalselyCalm:
    def test_alarms_come_and_go_while_text_stays_selected(self, page, folder):
        script = Script(folder, length_s=900)
        release = hung_run(script)
        script.process().span("other", 899, uid=4242)
        with viewing(page, script.write()):
            expect(alarm(page, "t:99")).to_be_visible()
            page.locator("tr", has_text="t:4242").locator(".stage").dblclick(position={"x": 25, "y": 8})
            release()
            expect(calm(page)).to_be_visible()
            script.process().span("judge", 200, uid=98)
            script.write()
            expect(alarm(page, "t:98")).to_be_visible()
            assert calm(page).count() == 0 and page.evaluate("getSelection().toString().trim()") == "other"

    def test_a_killed_worker_stays_an_alarm_while_the_job_goes_on(self, page, folder):
        env = os.environ | tracing_on(folder, run_id="r", launch_id="l", heartbeat_interval_s=0.3)
        with running([sys.executable, "-c", DRIVER], env=env):
            with running([sys.executable, "-c", WORKER], env=env, stdout=subprocess.PIPE) as worker:
                worker.stdout.readline()
            with viewing(page, folder):
                expect(alarm(page, "is dead")).to_be_visible()
                expect(page.locator(".tiles section.bad", has_text="lost")).to_contain_text(
                    "1 with other steps"
                )
                expect(page.locator("#status")).to_contain_text("Live")
                assert calm(page).count() == 0

    def test_a_stalled_server_and_a_deleted_folder_are_said_and_a_rerun_is_shown(self, page, folder):
        script = Script(folder, length_s=5, run="one")
        script.process().span("generate", 0, 1, uid=1)
        with viewing(page, script.write()) as viewer:
            expect(calm(page)).to_be_visible()
            viewer.process.send_signal(signal.SIGSTOP)
            expect(page.locator("#status")).to_contain_text("No answer")
            assert page.locator("main.stale").count() == 1 and "Live" not in page.inner_text("#status")
            viewer.process.send_signal(signal.SIGCONT)
            expect(page.locator("#status")).to_contain_text("Live")
            shutil.rmtree(folder)
            expect(page.locator("#status")).to_contain_text("No files")
            assert calm(page).count() == 0
            hung_run(Script(folder, run="two"))
            expect(alarm(page, "t:99")).to_be_visible()
            assert "run=two" in page.url and page.locator(".tiles b").nth(1).inner_text() == "40"


class TestTheSameAnswers:
    def test_a_restart_a_refits_aborts_a_failure_waste_and_a_slow_worker_are_all_shown(self, page, folder):
        with viewing(page, restarted_run(folder)):
            expect(alarm(page, "rank 2")).to_be_in_viewport()
            alarm(page, "rank 2").locator("a").first.click()
            assert re.search(r"equal rewards\s+55\s+5,500", shown(page, "hotspots"))
            visit(page, "steps")
            columns = page.locator("[data-key=parts] a")
            assert columns.count() == 14
            columns.nth(3).click()
            expect(page.locator("[data-key=launches] b")).to_have_text("launch 1")
            page.click("[data-key=launches] a")
            expect(page.locator("[data-key=launches] b")).to_have_text("launch 2")
            page.select_option("#scope", "5")
            expect(page.locator("[data-key=endings]")).to_contain_text("2 aborted")
            assert page.locator("[data-key=refits] .badge").all_inner_texts() == ["2"]
            idle = page.locator("[data-key=lanes] tr", has_text="Engine").locator(".number").all_inner_texts()
            assert idle == ["77%", "80%", "40%", "80%"]
            page.goto(page.url.replace("/steps", "/rollout") + "&id=600")
            assert "failed" in shown(page, "rollout") and page.locator("main .badge.good").count() == 0

    def test_a_late_rollout_moves_its_steps_column_and_the_headline(self, page, folder):
        script = Script(folder, length_s=100)
        process = script.process()
        for step in range(6):
            process.span("generate", 10 * step, 10 * step + 5, uid=step, step=step)
        with viewing(page, script.write(), "#/steps"):
            expect(page.locator("[data-key=parts] a").nth(1)).to_have_attribute(
                "title", re.compile("^Step 1: 5.00 s")
            )
            script.process().span("generate", 10, 70, uid=77, step=1)
            script.write()
            expect(page.locator("[data-key=parts] a").nth(1)).to_have_attribute("title", "Step 1: 60.0 s")
            expect(page.locator(".diagnoses")).to_contain_text("The slowest step, 1,")

    def test_a_retried_tool_is_one_attempt_and_the_stuck_span_is_among_hundreds(self, page, folder):
        script = Script(folder)
        process = script.process()
        root = process.span("agent", 0, uid=1)
        for turn in range(900):
            process.span("tool.search", turn, turn + 0.5, root, **({"error": "E: x"} if turn < 2 else {}))
        process.span("sandbox.run", 450.6, None, root)
        with viewing(page, script.write(), "#/rollout?id=1"):
            text = shown(page, "rollout")
            assert text.count("Attempt ") == 1 and "602 spans from the middle" in text
            expect(page.locator(".finding, .chain", has_text="sandbox.run").first).to_be_in_viewport()
            assert tab_stops(page) < 5


def test_two_live_runs_and_an_imported_log_keep_to_the_run_in_the_link(page, folder, cli):
    scripts = {run: Script(folder, length_s=age, run=run) for run, age in (("old", 20), ("new", 10))}
    for run, script in scripts.items():
        script.process().span(f"{run}.stage", 0, 1, uid=1)
        script.write()
    cli("import", DATA / "refit.log", "--output-dir", folder)
    with viewing(page, folder) as viewer:
        expect(page.locator("#run")).to_have_value("new")
        scripts["old"].process(until=30).span("late", 0, 1, uid=2)
        scripts["old"].write()
        assert "new.stage" in visit(page, "hotspots") and "late" not in shown(page, "hotspots")
        page.select_option("#run", "old")
        expect(page.locator("main")).to_contain_text("old.stage")
        links = page.locator("a[href^='#']").evaluate_all("all => all.map((each) => each.hash)")
        assert links and all("run=old" in link for link in links)
        copied = next(link for link in links if link.endswith("id=t%3A1"))
        page.goto("about:blank")
        page.goto(f"{viewer.url}/{copied}")
        assert "old.stage" in shown(page, "rollout")
        page.goto(f"{viewer.url}/{copied.replace('old', 'gone')}")
        expect(page.locator(".empty")).to_contain_text("Run gone is not here")


def test_whatever_a_static_page_links_to_is_in_it(page, folder, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("otel_rl_trace.viewer.snapshot._STEPS_OF_EACH_KIND", 1)
    cli("view", restarted_run(folder), "-o", tmp_path / "run.html")
    page.goto((tmp_path / "run.html").as_uri())
    shown(page, "now")
    found = page.evaluate(
        """async () => {
            const found = {};
            const coming = [location.hash];
            while (coming.length) {
                const link = coming.pop();
                if (link in found) continue;
                location.hash = link;
                await new Promise((go) => setTimeout(go, 10));
                while (document.querySelector("main.stale")) await new Promise((go) => setTimeout(go, 5));
                found[link] = document.querySelector(".empty")?.innerText ?? "";
                const unlinked = document.querySelectorAll("main .id [title]:not(a)");
                if (unlinked.length) found[link] = `not in the snapshot: ${unlinked[0].innerText}`;
                coming.push(...[...document.querySelectorAll("a[href^='#']")].map((each) => each.hash));
                const scopes = [...document.querySelector("#scope").options];
                coming.push(...scopes.map((each) => `#/now?run=run&scope=${each.value}`));
            }
            return found;
        }"""
    )
    assert len(found) > 40 and {link: text for link, text in found.items() if "snapshot" in text} == {}
    assert re.search(r"\d of 12 steps in detail", page.inner_text("#status"))
    page.fill("#search", "60")
    page.press("#search", "Enter")
    expect(page.locator("main h2").first).to_have_text("No rollout in the snapshot is 60, but these start so")


@pytest.fixture(scope="module")
def long_viewer(tmp_path_factory):
    with start_trace_viewer(long_run(tmp_path_factory.mktemp("long")), refresh_interval_s=30) as viewer:
        yield viewer


class TestALongRun:
    def test_every_step_is_there_behind_a_few_tab_stops_and_back_keeps_the_focus(self, page, long_viewer):
        page.goto(f"{long_viewer.url}/#/steps?scope=all")
        assert "The slowest step, 7," in shown(page, "steps")
        columns = page.locator("[data-key=parts] a")
        assert columns.count() == 520 and tab_stops(page) < 25
        first, last = columns.first.bounding_box(), columns.last.bounding_box()
        assert first["width"] >= 2 and first["x"] > 0 and last["x"] + last["width"] < 1280
        assert page.locator("[data-key=parts] .tick").all_inner_texts() == ["0", "5 s", "10 s"]
        assert page.locator("#scope option").count() == 522
        columns.last.focus()
        for key in ("Home", "ArrowRight", "Enter"):
            page.keyboard.press(key)
        expect(page.locator("main h2", has_text="Step 1")).to_be_visible()
        page.locator("canvas").press("End")
        page.locator("canvas").press("Enter")
        assert "t:601" in shown(page, "rollout")
        page.go_back()
        expect(page.locator("canvas")).to_be_focused()
        swatches = (
            page.locator(".legend")
            .last.locator(".stage")
            .evaluate_all(
                "all => all.map((e) => [e.innerText, getComputedStyle(e.firstChild).backgroundColor])"
            )
        )
        assert len(swatches) == len(dict(swatches)) == len({fill for _, fill in swatches}) >= 25

    def test_every_version_is_there_and_the_chosen_one_comes_into_view(self, page, long_viewer):
        page.goto(f"{long_viewer.url}/#/refit?scope=all")
        shown(page, "refit")
        ranks = page.locator("[data-subject]")
        assert page.locator("[data-key=versions] a").count() == 520 and tab_stops(page) < 10
        assert ranks.locator("tbody tr").count() == 64
        expect(ranks.locator(".legend")).to_be_in_viewport()
        edges = page.locator(".columns span").evaluate_all(
            "all => all.map((each) => each.getBoundingClientRect()).map((box) => [box.left, box.right])"
        )
        assert len(edges) == 6 and all(one[1] < other[0] for one, other in itertools.pairwise(edges))
        page.locator("[data-key=versions] a").last.click()
        expect(page.locator("h2", has_text="Version 100000,")).to_be_in_viewport()
        assert page.evaluate("document.documentElement.scrollWidth") <= 1280
