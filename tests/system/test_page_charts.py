"""The page in real Chromium: what its charts draw, and whether they can be read."""

import re

import pytest
from playwright.sync_api import expect

from otel_rl_trace.viewer import start_trace_viewer
from support.pages import VIEWS, alarm, shown, viewing, visit
from support.runs import eventful_run
from support.scripted import Script

SWATCHES = """[...document.querySelectorAll(".stage > i:not(.mark)")]
    .map((each) => [each.parentNode.innerText, getComputedStyle(each).backgroundColor])"""
# A stage that is most of a part of the time budget has that part's colour.
PART_OF_STAGE = {
    "generate": "generating",
    "tool.run": "tools",
    "judge": "reward",
    "train.update": "training",
    "refit.wire_transfer": "weight sync",
    "save_checkpoint": "checkpoints",
    "(untraced)": "untraced",
}


@pytest.fixture(scope="module")
def eventful(tmp_path_factory):
    folder = eventful_run(tmp_path_factory.mktemp("eventful"))
    with start_trace_viewer(folder, refresh_interval_s=30) as viewer:
        yield viewer.url


def contrast(one, other):
    def luminance(colour):
        levels = [int(level) / 255 for level in re.findall(r"\d+", colour)[:3]]
        red, green, blue = (v / 12.92 if v <= 0.04045 else ((v + 0.055) / 1.055) ** 2.4 for v in levels)
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05

    return max(luminance(one) / luminance(other), luminance(other) / luminance(one))


def middle(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_the_runs_budget_has_the_checkpoints_between_steps_and_findings_have_cost_and_advice(page, eventful):
    page.goto(f"{eventful}/#/steps")
    shown(page, "steps")
    assert re.search(r"checkpoints\s+12% 100.0 s", page.inner_text(".shares"))
    column = page.locator("[data-key=parts] a").nth(3)
    assert column.get_attribute("title").endswith("30.0 s, and 20.0 s between steps")
    assert dict(page.evaluate(SWATCHES))["checkpoints"] in column.evaluate("e => e.style.backgroundImage")
    assert page.locator("[data-key=parts] .tick").all_inner_texts() == ["0", "20 s", "40 s", "60 s"]
    finding = page.locator(".finding", has_text="Checkpoints")
    assert finding.locator(".cost").inner_text() == "costs 100.0 s" and "less often" in finding.inner_text()


def test_a_colour_has_one_meaning_and_shows_in_both_themes(page, eventful):
    page.goto(f"{eventful}/#/steps")
    shown(page, "steps")
    meanings = {}
    for name, fill in page.evaluate(SWATCHES):
        meanings.setdefault(fill, set()).add(PART_OF_STAGE.get(name, name))
    assert len(meanings) >= 10 and [names for names in meanings.values() if len(names) > 1] == []
    fills = page.evaluate(
        """async () => {
            const { colour, partColour, PART_COLOURS } = await import("viewer/colours.js");
            const stages = Array.from({ length: 100 }, (_, number) => colour(`${number}`));
            return [...Object.keys(PART_COLOURS).map(partColour), ...stages];
        }"""
    )
    for _ in ("light", "dark"):
        card, faint = page.evaluate(
            """["card", "faint"].map((name) => {
                document.body.style.color = `var(--${name})`;
                return getComputedStyle(document.body).color;
            })"""
        )
        assert min(contrast(fill, card) for fill in [*fills, faint]) >= 3
        page.click("#theme")


def test_a_finding_links_to_its_moment_on_one_axis_with_steps_engines_gpus_and_learning(page, eventful):
    def values(title):
        return page.locator(f".row[data-key='{title}'] .series").all_inner_texts()

    def step(number):
        return page.locator(".step", has_text=re.compile(f"^{number}$"))

    def point_at(box, share):
        page.mouse.move(box["x"] + share * box["width"], box["y"] + 5)

    page.goto(eventful)
    alarm(page, "function tests").get_by_role("link", name="Timeline").click()
    shown(page, "timeline")
    assert middle(page.locator(".across .moment"))[0] == pytest.approx(step(17).bounding_box()["x"], abs=4)
    died, again = (middle(page.locator(f".across .{kind}"))[0] for kind in ("death", "restart"))
    assert middle(step(11).first)[0] < died < again < middle(step(11).last)[0]
    assert "illegal memory access" in page.get_attribute(".strip .death", "title")
    assert page.locator(".strip .refit").count() == 25
    point_at(step(20).bounding_box(), 0.2)
    expect(page.locator(".pointer")).to_contain_text("step 20")
    full, half = (int(re.search(r"(\d+)%", each)[1]) for each in values("KV cache in use"))
    assert full >= 90 and 45 <= half <= 50 and values("rollouts in flight") == ["mean\n32"]
    assert values("GPU memory in use")[3] == "node1 GPU 3\n64 GB" and "tests\n0" in values("mean reward")
    point_at(step(2).bounding_box(), 0.9)
    expect(page.locator(".pointer")).to_contain_text("step 2")
    assert values("KL") == ["mean\n0.005"] and values("rollouts in flight") == ["mean\n0"]
    crosses = page.locator(".row[data-key=loss] .cross")
    assert crosses.count() == 2 and middle(crosses.first)[0] > middle(step(22))[0]
    step(5).click()
    expect(page.locator("main h2", has_text="Step 5")).to_be_visible()
    visit(page, "timeline")
    assert page.locator(".step").all_inner_texts() == ["5"]


def test_hotspots_are_all_of_the_steps_that_they_name(page, eventful):
    for scope, words, count in (("latest", "of steps 0 to 23", "800"), ("4", "of step 4", "32")):
        page.goto(f"{eventful}/#/hotspots?scope={scope}")
        expect(page.locator(".scope")).to_contain_text(words)
        row = page.locator("[data-key=stages] tr", has_text="generate")
        assert row.locator(".number").first.inner_text() == count


def test_a_lane_tells_stages_apart_and_a_resumed_rollout_is_not_drawn_as_aborted(page, folder):
    script = Script(folder)
    worker, engine = (script.process(name, until=20, closes=True) for name in ("Worker", "Engine"))
    root = worker.step(0, 0, 7)
    worker.span("generate", 0, 5, uid=1, step=0)
    worker.span("train.update", 5, 7, root)
    for uid in (2, 3):
        engine.span("generate", 0, 2, uid=uid, step=0, status="aborted")
    engine.span("generate", 3, 4, uid=2, step=0, status="completed")
    with viewing(page, script.write(), "#/steps"):
        shown(page, "steps")
        bars = page.locator("[data-key=lanes] tr", has_text="Worker").locator(".track i")
        titles = bars.evaluate_all("all => all.map((each) => each.title)")
        assert titles == ["generate: 5.00 s", "train.update: 2.00 s"]
        endings = page.locator("[data-key=endings] .badge").all_inner_texts()
        assert sorted(endings) == ["1 aborted", "1 resumed after an abort"]


def test_a_rank_that_hangs_has_the_longest_bar_and_a_link_opens_its_backend(page, folder):
    script = Script(folder)
    ranks = [script.process("Engine") for _ in range(4)]
    for version in range(8):
        for rank, process in enumerate(ranks):
            for backend, at in (("nccl", 20 * version), ("disk", 20 * version + 10)):
                end = at + (8 if (backend, rank, version) == ("nccl", 2, 5) else 1)
                end = None if (backend, rank, version) == ("nccl", 1, 7) else end
                stages = [("registration", at, at + 0.1), ("wire_transfer", at + 0.1, end)]
                process.refit(version, at, end, rank=rank, stages=stages, backend=backend)
    with viewing(page, script.write()):
        title = page.locator("[data-subject] h2")
        page.locator(".finding a", has_text="version 5").first.click()
        expect(title).to_contain_text(re.compile("Version 5.*nccl"))
        page.go_back()
        page.locator(".finding a", has_text="version 7").first.click()
        expect(title).to_contain_text(re.compile("Version 7.*nccl"))
        rows = page.locator("[data-key=ranks] tbody tr")
        widths = [row.locator("[title*=wire_transfer]").bounding_box()["width"] for row in rows.all()]
        assert rows.first.inner_text().startswith("1 open") and widths[0] > 100 * max(widths[1:])


def test_a_long_stage_name_pushes_no_figure_out_of_view(page, folder):
    name = "my_package.environments.sandboxed.python_interpreter." * 4
    script = Script(folder)
    process = script.process()
    process.span(name, 0, 2, process.span("rollout", 0, 3, uid=1, step=0))
    process.span(name, 990, uid=2, step=0)
    with viewing(page, script.write(), "#/rollout?id=1"):
        for view in ("rollout", *VIEWS[:3]):
            assert name in (shown(page, view) if view == "rollout" else visit(page, view))
            too_wide = page.evaluate(
                """[document.documentElement, ...document.querySelectorAll(".scroll")]
                    .filter((each) => each.scrollWidth > each.clientWidth).map((each) => each.dataset.key)"""
            )
            assert too_wide == [], view
