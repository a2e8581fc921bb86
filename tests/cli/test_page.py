"""`export -f html`, in a real browser."""

import os
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from support.scripts import command

import busylog
from busylog import Alert, Audio, Bus, Histogram, HParams, Image, Metrics, Table, Text, Video
from busylog.tools.page import page_of

HOSTILE = '</script></title><img src=x onerror="document.title=1">$x$ &amp; 损失'


def make(folder, lr=0.1):
    with Bus(folder, []) as bus:
        bus.emit(HParams({"lr": lr, HOSTILE: HOSTILE}))
        for step in range(30):
            bus.emit(Metrics({"loss": lr + 1 / (step + 1), HOSTILE: step}, step))
            bus.emit(Image("picture", np.full((3, 8, 8), step / 30), step, caption=HOSTILE))
            bus.emit(Table("rollouts", [{HOSTILE: f"{HOSTILE} " * 9, "reward": step}], step, append=True))
        bus.emit(Text(HOSTILE, HOSTILE))
        bus.emit(Video("clip", np.random.default_rng(0).random((4, 3, 32, 32))))
        bus.emit(Audio("sound", np.zeros(800), sample_rate=8000))
        bus.emit(Histogram("spread", np.arange(5)))
        bus.emit(Alert(HOSTILE, HOSTILE, step=3))
    command("tag", folder, "--note", HOSTILE)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="it needs chromium on the PATH")
@pytest.mark.parametrize("runs", [1, 2])
def test_the_page_works_offline_narrow_and_wide(tmp_path, runs):
    from playwright.sync_api import sync_playwright

    for number in range(runs):
        make(tmp_path / "runs" / f"<b>{number}", 0.1 + number)
    command("export", tmp_path / "runs", "-o", path := tmp_path / "report.html")
    with (
        sync_playwright() as driver,
        driver.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        page, heard = browser.new_page(offline=True), []
        page.on(
            "request", lambda request: request.url.startswith(("data:", "file:")) or heard.append(request.url)
        )
        page.on("console", lambda message: heard.append(message.text))
        page.goto(path.as_uri())
        assert page.title() == ("<b>0" if runs == 1 else "2 runs")
        assert page.locator("pre").first.inner_text() == HOSTILE and "1 histogram: spread" in page.inner_text(
            "body"
        )
        assert page.locator(".charts img").count() == 2 and page.locator("b, [onerror]").count() == 0
        page.wait_for_function(
            "[...document.querySelectorAll('video, audio')].every(each => each.duration > 0)"
        )
        assert page.evaluate("[...document.images].every(each => each.naturalWidth > 0)")
        slider = page.locator(".slider", has=page.get_by_label("step of rollouts")).first
        assert slider.locator("td:visible").last.inner_text() == "29"
        slider.locator("input").press("Home")
        assert [slider.locator(each).last.inner_text() for each in ("output", "td:visible")] == [
            "step 0",
            "0",
        ]
        for width in (360, 1400):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert heard == []


def test_it_is_bounded_and_says_what_it_left_out(run_dir, tmp_path):
    noise = np.random.default_rng(0)
    with Bus(run_dir, []) as bus:
        for step in range(12):
            bus.emit(Image("noise", noise.random((3, 100, 100)), step))
            bus.emit(Table("rows", [[row] for row in range(80)], step))
        bus.emit(Video("large", noise.random((40, 3, 128, 128))))
        bus.emit(Audio("linked", np.zeros(8), sample_rate=8000))
    (sound,) = run_dir.glob("media/linked*")
    os.replace(sound, tmp_path / "private")
    sound.symlink_to(tmp_path / "private")
    page = page_of({"run": run_dir}, room=300_000)
    assert len(page) < 320_000 and 'title="step 11"' in page and "of those from 0 to 11" in page
    assert all(
        each in page for each in ("and 30 more rows", "large of run, which is too large", "linked of run")
    )


def test_a_reader_draws_itself_in_a_notebook(run_dir):
    from IPython.core.formatters import DisplayFormatter

    with Bus(run_dir, []) as bus:
        bus.emit(Metrics({HOSTILE: 1}, 0))
    for reader in (busylog.read(run_dir), busylog.read_all(run_dir)):
        tags, parser = [], HTMLParser()
        parser.handle_starttag = lambda name, attributes, tags=tags: tags.append((name, dict(attributes)))
        parser.feed(DisplayFormatter().format(reader)[0]["text/html"])
        ((name, attributes),) = tags
        assert (name, attributes["sandbox"]) == ("iframe", "allow-scripts") and "image/svg+xml" in attributes[
            "srcdoc"
        ]
