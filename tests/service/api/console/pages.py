"""The console in a tab of Chromium, as its user handles it."""

import csv
import io
import os
import subprocess
import sys

import numpy as np

# Chromium logs each refusal of the API, which the page then shows. One of an asset is an error.
_REFUSAL = "Failed to load resource: the server responded with a status of 4"
MARKUP = '<b>b</b><img src="x" onerror="document.title=1"><a href="/">a</a>&amp;'


class Console:
    def __init__(self, page, url, *, width=1280, scheme="light"):
        self.page, self.base, self.errors, self.requested = page, url.rpartition("/")[0] + "/", [], []
        page.set_default_timeout(60_000)
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        page.on("console", self._hear)
        page.on("pageerror", lambda error: self.errors.append(error.stack))
        page.on("request", lambda request: self.requested.append(request.url))
        page.goto(url)

    def _hear(self, message):
        is_refusal = message.text.startswith(_REFUSAL) and "/v1/" in message.location["url"]
        if message.type in ("error", "warning") and not is_refusal:
            self.errors.append(message.text)

    def text(self, selector):
        """Once it is in sight."""
        self.page.wait_for_selector(selector)
        return self.page.inner_text(selector)

    def shows(self, selector, text):
        self.page.locator(selector).filter(has_text=text).first.wait_for()

    def rows(self, label):
        """The cells of a table."""
        table = self.page.get_by_role("region", name=label, exact=True)
        table.wait_for()
        return table.evaluate("t => [...t.querySelectorAll('tbody tr')].map(r => [...r.cells].map(c => c.innerText))")

    def settle(self, output="scan-output"):
        self.page.wait_for_selector(f"#{output}[aria-busy=false]", state="attached")

    def use_sample(self):
        self.page.click("#sample")
        self.settle()

    def upload(self, content, name="table.csv"):
        content = content.encode() if isinstance(content, str) else content
        self.page.set_input_files("#file", {"name": name, "mimeType": "text/csv", "buffer": content})
        self.settle()

    def choose(self, **choices):
        for control, value in choices.items():
            if isinstance(value, bool):
                self.page.set_checked(f"#{control}", value)
            elif self.page.locator(f"input#{control}").count():
                self.page.fill(f"#{control}", value)
                self.page.press(f"#{control}", "Tab")
            else:
                self.page.select_option(f"#{control}", value)
        self.settle()

    def download(self, label):
        """The name and the path of the file that a button saves."""
        with self.page.expect_download() as waiting:
            self.page.click(f"text=Download {label}")
        return waiting.value.suggested_filename, waiting.value.path()

    def plotted(self, name):
        """A trace's rows and values. A break in its line is NaN."""
        x, y = self.page.eval_on_selector(
            "#plot", "(plot, name) => { const t = plot.data.find(t => t.name === name); return [t.x, t.y] }", name
        )
        return np.array(x, int), np.array(y, float)

    def ticks(self):
        """The labels of the x axis, from left to right."""
        found = "all => all.map(tick => [tick.getBoundingClientRect().x, tick.textContent])"
        return [text for _, text in sorted(self.page.eval_on_selector_all("#plot .xtick text", found))]

    def read(self, *keys):
        """What the plot says of the row that these keys lead to."""
        for key in keys:
            self.page.press("#plot", key)
        return self.page.locator("#readout strong").all_inner_texts()

    def run(self, program, button="Run"):
        self.page.click("nav >> text=Program")
        self.page.fill("#program-text", program)
        self.page.click(f"button:text-is('{button}')")
        self.settle("program-output")

    def enter_key(self, key):
        self.page.fill("#key", key)
        self.page.press("#key", "Enter")

    def has_markup(self):
        """Whether `MARKUP` became elements anywhere."""
        return self.page.locator("main b, main img, main a:text-is('a'), #plot a, #plot tspan").count() > 0

    def run_snippets(self, folder, **variables):
        """The rows that curl prints, and the one that Python does."""
        curl, python = (self.page.text_content(f"#{name}") for name in ("curl", "python"))
        printed = []
        for command in (["bash", "-o", "pipefail", "-c", curl], [sys.executable, "-X", "utf8", "-c", python]):
            done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True)
            assert done.returncode == 0, (command[-1], done.stdout, done.stderr)
            printed.append(done.stdout.decode())
        return list(csv.DictReader(io.StringIO(printed[0]))), printed[1].rstrip("\n")
