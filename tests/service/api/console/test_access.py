"""The console by keyboard, on a narrow screen, in the dark, and behind a proxy; and the API reference."""

import http.client
import http.server
import json
import re
import threading
from contextlib import closing

import numpy as np
import pytest

from tests.support.callers import step


def contrast(*colors):
    """WCAG's ratio, of two colors in CSS's rgb()."""
    channels = np.array([re.findall(r"\d+", color)[:3] for color in colors], float) / 255
    linear = np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
    darker, lighter = sorted(linear @ [0.2126, 0.7152, 0.0722])
    return (lighter + 0.05) / (darker + 0.05)


@pytest.fixture
def proxied(url):
    """The service under the path /under/here/ of a proxy, which has nothing elsewhere."""

    class Proxy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith("/under/here/"):
                return self.send_error(404)
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            with closing(http.client.HTTPConnection(url.removeprefix("http://"))) as service:
                service.request(self.command, self.path.removeprefix("/under/here"), body, dict(self.headers))
                reply = service.getresponse()
                self.send_response_only(reply.status)
                for header in reply.getheaders():
                    self.send_header(*header)
                self.end_headers()
                return self.wfile.write(reply.read())

        do_POST = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield f"http://127.0.0.1:{server.server_port}/under/here"
        server.shutdown()


@pytest.mark.full
def test_the_keyboard_alone_is_enough(console, tmp_path):
    page, press = console.page, console.page.keyboard.press

    def tab_to(selector, key="Tab"):
        for _ in range(30):
            press(key)
            if page.locator(f"{selector}:focus").count():
                assert page.evaluate("getComputedStyle(document.activeElement).outlineStyle") == "solid"
                return
        pytest.fail(f"{key} never reaches {selector}")

    (file := tmp_path / "table.csv").write_text("a,b\n1,5\n2,7\n3,6\n4,2\n5,1\n")
    with page.expect_file_chooser() as chooser:
        tab_to("#choose")
        press("Enter")
    chooser.value.set_files(file)
    console.settle()
    for control in ("#column", "#op"):
        tab_to(control)
        press("ArrowDown")
        console.settle()
    assert console.text("#headline") == "Highest 7, at row 1"

    tab_to("#plot")
    for key in ("Home", "ArrowRight", "ArrowRight", "+"):
        press(key)
    assert console.read() == ["2", "6", "7"]
    assert console.plotted("series")[0].tolist() == [1, 2, 3]

    tab_to("a[href='#program']", "Shift+Tab")
    press("Enter")
    tab_to("#program-form [type=submit]")
    press("Enter")
    assert len(console.rows("Steps")) == 4
    tab_to("a[href='#status']", "Shift+Tab")
    press("Enter")
    assert "Queue" in console.text("#devices")


@pytest.mark.full
def test_no_view_scrolls_sideways_at_360_pixels(visit, url):
    console, long = visit(f"{url}/", width=360), "long" * 50

    def overflow():
        return console.page.evaluate("document.documentElement.scrollWidth - document.documentElement.clientWidth")

    console.page.click("summary")
    console.upload(f"day,{long}\n2024-01-01,1\n2024-01-02,{2**62}\n", name=f"{long}.csv")
    assert 250 < console.page.locator("#plot .main-svg").first.bounding_box()["width"] < 360
    assert overflow() == 0
    for op in ("abs", "cummin"):  # the second fails
        console.run(json.dumps({"inputs": {long: [1]}, "steps": [step(op, "y", x=long)], "fetch": [long]}))
        assert overflow() == 0
        assert console.page.eval_on_selector("[aria-label=Steps]", "own => own.scrollWidth - own.clientWidth") == 0
    console.page.click("nav >> text=Status")
    console.page.wait_for_selector("#devices section")
    assert overflow() == 0


@pytest.mark.full
def test_the_page_and_the_plot_follow_the_color_scheme(visit, url):
    console = visit(f"{url}/", scheme="dark")
    console.upload("x\n2\n1\n")

    def style(selector, name):
        return console.page.eval_on_selector(selector, "(own, name) => getComputedStyle(own)[name]", name)

    for scheme, opposite in (("dark", "rgb(255, 255, 255)"), ("light", "rgb(0, 0, 0)")):
        console.page.emulate_media(color_scheme=scheme)
        ground = style(".panel", "backgroundColor")
        assert contrast(ground, opposite) > 15
        console.page.wait_for_selector(f"#plot .main-svg[style*='{ground}']")
        texts = [style("#headline", "color"), style("#scan-facts", "color"), style("#plot .xtick text", "fill")]
        assert min(contrast(text, ground) for text in texts) > 4.5


@pytest.mark.full
def test_the_console_works_under_a_proxys_path(visit, proxied):
    console = visit(f"{proxied}/")
    console.use_sample()
    assert console.text("#headline strong") == "-7.1"
    assert f"{proxied}/v1/ops/cummin?" in console.text("#curl")


@pytest.mark.full
def test_the_reference_needs_nothing_from_another_host(visit, url):
    console = visit(f"{url}/docs", scheme="dark")
    console.shows(".opblock-summary-path", "/v1/run")
    ground = console.page.evaluate("getComputedStyle(document.documentElement).backgroundColor")
    assert ground.startswith("rgb(")
    assert contrast(ground, "rgb(255, 255, 255)") > 12


@pytest.mark.full
def test_the_reference_tries_a_request_out_under_a_proxys_path(visit, proxied):
    console = visit(f"{proxied}/docs")
    operation = console.page.locator("#operations-programs-run_program")
    operation.locator(".opblock-summary-control").click()
    operation.locator(".try-out__btn").click()
    with console.page.expect_response(f"{proxied}/v1/run") as reply:
        operation.locator(".execute").click()
    assert reply.value.json()["outputs"]["worst"]["data"] == 0.75
    console.shows(".live-responses-table", "0.75")
