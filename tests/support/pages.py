"""The viewer's page in a browser."""

from playwright.sync_api import expect

VIEWS = ["now", "steps", "hotspots", "rollout", "refit"]
expect.set_options(timeout=60_000)


def shown(page, name):
    page.wait_for_selector(f"main[data-view={name}]:not(.stale)")
    return page.locator("main").inner_text()


def visit(page, name):
    page.keyboard.press(str(VIEWS.index(name) + 1))
    return shown(page, name)
