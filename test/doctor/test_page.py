import math
import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

from icefall_stability.cli import main

from .logs import decaying, make_log

MARKUP = '</pre></title></svg><script>alert(1)</script><img src="x">'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def values(self, name):
        return [attrs[name] for _, attrs in self.tags if name in attrs]


@pytest.fixture
def page(doctor, tmp_path):
    said = {
        500: f"Stability guard: quarantine at step 500: {MARKUP}",
        900: "Stability guard: rollback at step 900: the loss is NaN",
        950: "Clipping_scale=2.0, grad-norm quartiles 1.0e+02 1.5e+02 1.8e+02 2.3e+02 9.0e+02, ",
    }
    log = make_log(decaying, steps=11_000, valid=decaying, after=said, done=False)
    doctor(log + f"ValueError: {MARKUP}\n", "--html", tmp_path / "page.html")
    return tmp_path / "page.html"


def check(page):
    assert page.values("aria-label") == ["Loss, Learning rate, Gradient scale, Gradient norm"]
    assert {"mark onset", "mark rollback", "mark quarantine"} <= {*page.values("class")}
    assert all(link.startswith("#") for link in page.values("xlink:href"))
    assert MARKUP in page.text
    assert not {"script", "img", "link"} & {tag for tag, _ in page.tags}
    assert not page.values("src") + page.values("href")


def test_the_page_is_whole_and_text_stays_text(page):
    check(Page(page.read_text()))


def test_a_browser_reads_it_the_same_way(page, tmp_path):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("needs chromium on PATH")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom"
    flags += " --disable-background-networking --disable-component-update"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " --no-sandbox"
    command = [browser, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    check(Page(subprocess.run(command, capture_output=True, text=True, timeout=120).stdout))


@pytest.mark.parametrize(
    "value, steps", [(1.0, 0), (0.0, 1), (-3.0, 600), (1e-300, 600), (1e300, 600), (math.nan, 600)]
)
@pytest.mark.filterwarnings("error::RuntimeWarning", "error:.*(layout|axis|scale)")
def test_odd_numbers_still_draw(doctor, tmp_path, value, steps):
    log = make_log(lambda step: value if step != 50 else 1.0, steps=steps, lr=lambda step: 0.0)
    doctor(log, "--html", tmp_path / "page.html")
    drawn = " ".join(Page((tmp_path / "page.html").read_text()).values("d"))
    assert "nan" not in drawn and "inf" not in drawn and bool(drawn) == bool(steps)


def test_the_page_does_not_replace_a_log(tmp_path):
    log = tmp_path / "log-train"
    log.write_text(make_log(steps=200))
    assert main(["doctor", "--html", str(log), str(log)]) == 2
    assert log.read_text() == make_log(steps=200)
