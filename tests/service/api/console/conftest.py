import pytest

from tests.deploy.tools import tool
from tests.service.api.console.pages import Console

_QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
_QUIET += ["--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    """Not for the session: Playwright holds this thread's event loop until it stops, and other tests need one."""
    from playwright.sync_api import sync_playwright

    chromium = tool("chromium")
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=chromium, args=_QUIET)
        yield launched.new_context(permissions=["clipboard-read", "clipboard-write"])
        launched.close()


@pytest.fixture
def visit(browser):
    """Opens a tab. Whatever the test, the page may log no error, and may ask nothing of another origin."""
    opened = []

    def visit(url, **options):
        opened.append(Console(browser.new_page(), url, **options))
        return opened[-1]

    yield visit
    for console in opened:
        console.page.close()
    for console in opened:
        assert console.errors == []
        assert [url for url in console.requested if not url.startswith((console.base, "data:"))] == []


@pytest.fixture
def console(visit, url):
    return visit(f"{url}/")
