import pytest

from support.programs import browser


@pytest.fixture(scope="module")
def chromium():
    with browser() as launched:
        yield launched


@pytest.fixture
def page(chromium):
    page = chromium.new_page(viewport={"width": 1280, "height": 720})
    page.trouble = []
    page.on("console", lambda message: page.trouble.append(message.text))
    page.on("pageerror", lambda error: page.trouble.append(str(error)))
    page.on(
        "request",
        lambda r: r.url.startswith(("http://127.0.0.1:", "data:", "file:")) or page.trouble.append(r.url),
    )
    yield page
    page.close()
    assert page.trouble == []
