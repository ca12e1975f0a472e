"""The page in real Chromium, on what is wrong at this moment: Now, search, and a hung rollout's own page."""

import os
import re
import signal
import subprocess
import sys

from playwright.sync_api import expect

from support.common import tracing_on
from support.pages import alarm, calm, shown, viewing
from support.programs import running
from support.runs import restarted_run
from support.scripted import Script, grpo_step
from support.watching import hung_run

DEADLOCK = """
import threading, time, otel_rl_trace as rl
cache, index = threading.Lock(), threading.Lock()

def cache_then_index():
    with rl.trace_span({"uid": "a1"}, "judge", train_step=0), cache:
        time.sleep(0.5)
        with index:
            pass

def index_then_cache():
    with rl.trace_span({"uid": "b2"}, "search", train_step=0), index:
        time.sleep(0.5)
        with cache:
            pass

threading.Thread(target=cache_then_index).start()
index_then_cache()
"""
POOL = """
import multiprocessing, time, otel_rl_trace as rl

def work():
    with rl.trace_span({"uid": 2}, "generate", train_step=0):
        print(flush=True)
    time.sleep(300)

with rl.trace_span({"uid": 1}, "prepare", train_step=0):
    multiprocessing.get_context("fork").Process(target=work).start()
time.sleep(300)
"""


def test_a_hang_that_has_ended_is_no_alarm_and_healthy_work_has_no_verdict(page, folder):
    script = Script(folder, length_s=900)
    process = script.process()
    at = 0
    for step in range(60):
        for uid in range(10 * step, 10 * step + 4):
            process.span("tool", at, at + (100 if uid in (100, 120) else 2), uid=uid, step=step)
        at += 100 if step in (10, 12) else 10
    process.span("generate", 899.9, uid=777, step=60)
    with viewing(page, script.write()):
        over = page.locator("section", has_text="Earlier in this run")
        expect(over.locator("li.plain")).to_contain_text([re.compile(r"Over.*tool.*From \d\d:\d\d", re.S)])
        assert alarm(page, "").count() == 0 and calm(page).count() == 1
        assert "slow" not in page.locator("tr", has_text="t:777").inner_text()
        script.process().span("tool", 780, uid=999, step=60)
        script.write()
        expect(alarm(page, "t:999")).to_be_in_viewport()
        assert alarm(page, "").count() == 1
        assert alarm(page, "").bounding_box()["y"] < over.bounding_box()["y"]


def test_the_page_leaves_a_run_whose_driver_was_killed_for_its_restart_also_after_a_reload(page, folder):
    env = os.environ | tracing_on(folder, run_id="first", heartbeat_interval_s=0.3)
    with running(
        [sys.executable, "-c", POOL], env=env, stdout=subprocess.PIPE, start_new_session=True
    ) as driver:
        try:
            driver.stdout.readline()
            with viewing(page, folder) as viewer:
                expect(page.locator("#status")).to_contain_text("Live")
                driver.kill()
                expect(page.locator("#status")).to_contain_text("No driver")
                assert calm(page).count() == 0
                page.reload()
                shown(page, "now")
                script = Script(folder, length_s=0, run="second")
                script.process().span("engine", 0, uid=5)
                script.write()
                expect(page.locator("tr", has_text="t:5")).to_be_visible()
                assert "run=second" in page.url
                page.goto(f"{viewer.url}/#/now?run=first")
                expect(page.locator("#status")).to_contain_text("A newer run has begun")
        finally:
            os.killpg(driver.pid, signal.SIGKILL)


def test_an_answer_that_lags_says_its_age_and_is_not_calm(page, folder):
    def late(route):
        route.fulfill(json=route.fetch().json() | {"age_s": 42})

    script = Script(folder, length_s=5)
    script.process().span("generate", 0, 1, uid=1)
    with viewing(page, script.write()):
        expect(calm(page)).to_be_visible()
        page.route("**/api/view*", late)
        expect(page.locator("#status")).to_contain_text("This is the run as it was 42.0 s ago")
        assert calm(page).count() == 0
        page.unroute_all(behavior="ignoreErrors")


def test_a_hung_rollouts_link_has_its_diagnosis_its_line_and_the_circle_of_waits(page, folder, tmp_path):
    (job := tmp_path / "job.py").write_text(DEADLOCK)
    env = os.environ | tracing_on(folder, heartbeat_interval_s=0.5)
    with running([sys.executable, job], env=env), viewing(page, folder, "#/rollout?id=A1"):
        expect(alarm(page, "eadlock")).to_be_in_viewport()
        expect(page.locator(".chain li:not(.arrow) b")).to_have_text(
            ["rollout a1", "rollout b2", "rollout a1"]
        )
        chain = page.inner_text(".chain")
        assert "cache_then_index (job.py:8)" in chain and "index_then_cache (job.py:14)" in chain
        assert "circle" in chain and "unknown" not in shown(page, "rollout")
        expect(page.locator(".stack", has_text="cache_then_index").first).to_be_visible()


def test_a_sibling_leads_to_the_rollout_that_hangs_also_in_a_static_page(page, folder, cli, tmp_path):
    script = Script(folder)
    driver, worker = script.process(), script.process("Engine")
    for step in range(4):
        grpo_step(driver, worker, step, 20 * step)
    grpo_step(driver, worker, 4, 80, special=lambda uid, root: driver.span("tool", 90, None, root))
    cli("view", script.write(), "-o", tmp_path / "run.html")
    page.goto((tmp_path / "run.html").as_uri() + "#/rollout?id=T:40008")
    expect(page.locator(".chain li:not(.arrow) b")).to_have_text(["rollout t:40008", "rollout t:40015"])
    expect(alarm(page, "t:40015")).to_be_visible()


def test_search_ignores_case_looks_in_other_runs_and_says_what_it_leaves_out(page, folder):
    def search(text):
        page.fill("#search", text)
        page.press("#search", "Enter")

    for run, length_s, uids in (("old", 900, ["c0ffee"]), ("new", 100, [f"ab{n:02}" for n in range(45)])):
        script = Script(folder, length_s=length_s, run=run)
        process = script.process(until=50, closes=True)
        for uid in uids:
            process.span("generate", 0, 1, uid=uid)
        script.write()
    with viewing(page, folder):
        shown(page, "now")
        title = page.locator("main h2").first
        search("AB07")
        expect(title).to_contain_text("t:ab07")
        search("ab")
        expect(title).to_contain_text("the latest 20 of 45")
        search("C0FFEE")
        expect(title).to_have_text("C0FFEE is in another run")
        page.click("main a")
        expect(title).to_contain_text("t:c0ffee")
        expect(page.locator("#run")).to_have_value("old")


def test_a_rollout_stops_ageing_when_its_process_dies(page, folder):
    script = Script(folder)
    hung_run(script)
    script.process("Worker", until=130).span("sandbox", 100, uid=555)
    with viewing(page, script.write()):
        row = page.locator("tr", has_text="t:555")
        expect(row.locator(".number").first).to_have_text("30.0 s")
        page.keyboard.press("3")
        shown(page, "hotspots")
        expect(row.locator(".number")).to_have_text("30.0 s")
        row.locator("a").click()
        shown(page, "rollout")
        assert page.inner_text("main h2 small") == "30.0 s"


def test_tiles_are_of_the_latest_launch(page, folder):
    script = Script(folder)
    for script.launch, since, uids in (("first", 0, range(5)), ("second", 200, range(10, 13))):
        process = script.process(since=since, until=since + 50, closes=True)
        for uid in uids:
            process.span("generate", since, since + 1, uid=uid, step=3)
    with viewing(page, script.write()):
        tile = page.locator(".tiles section", has_text="completed")
        expect(tile).to_have_text(re.compile(r"^3\s*completed in step 3\s*5 more before the restart$"))


def test_view_waits_for_a_folder_that_is_yet_to_come(page, tmp_path, cli):
    folder = tmp_path / "later"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with running([sys.executable, "-m", "otel_rl_trace", "view", folder], **pipes) as view:
        page.goto(view.stdout.readline().split()[-1])
        assert f"{folder} does not exist yet" in view.stderr.readline()
        expect(page.locator(".empty")).to_contain_text("Nothing has been traced yet")
        restarted_run(folder)
        expect(alarm(page, "rank 2")).to_be_visible()
        page.goto("about:blank")
    assert "typo" in cli("view", tmp_path / "typo", "-o", tmp_path / "run.html", code=2)
