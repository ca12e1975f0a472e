"""The viewer's page in a browser."""

from contextlib import contextmanager

from playwright.sync_api import expect

from otel_rl_trace.viewer import start_trace_viewer

VIEWS = ["now", "steps", "hotspots", "rollout", "refit", "timeline"]
expect.set_options(timeout=60_000)


def shown(page, name):
    page.wait_for_selector(f"main[data-view={name}]:not(.stale)")
    return page.locator("main").inner_text()


def visit(page, name):
    page.keyboard.press(str(VIEWS.index(name) + 1))
    return shown(page, name)


@contextmanager
def viewing(page, folder, fragment=""):
    with start_trace_viewer(folder, refresh_interval_s=0.2) as viewer:
        page.goto(f"{viewer.url}/{fragment}")
        try:
            yield viewer
        finally:
            page.goto("about:blank")


def alarm(page, text):
    return page.locator(".diagnoses li:is(.warn, .bad)", has_text=text)


def calm(page):
    return page.locator(".findings.good")
