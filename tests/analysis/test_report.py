"""The report, in a real browser. Every test also fails on a console error or a network request."""

import os
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from gradmeter._format.writer import Row, RunWriter

from .logs import write_series
from .runs import LAYER, NAMES, Sketch, eventful


@pytest.fixture(scope="module")
def browser():
    if (path := shutil.which("chromium")) is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


class Report:
    def __init__(self, page):
        self.page = page

    def plot(self, name, part="data"):
        self.page.wait_for_selector("body[aria-busy=false]")
        return self.page.evaluate("([id, part]) => document.getElementById(id)[part]", [f"{name}-plot", part])

    def trace(self, plot, name):
        (found,) = [trace for trace in self.plot(plot) if trace["name"] == name]
        return dict(zip(found["x"], found["y"]))

    def rows(self):
        return self.plot("heat", "layout")["yaxis"]["ticktext"]

    def hottest(self, plot="heat"):
        heat = self.plot(plot)[0]
        shades = np.array(heat["z"], float)
        row, column = np.unravel_index(np.nanargmax(shades), shades.shape)
        return heat["text"][row][column], heat["x"][column : column + 2]

    def area(self, plot):
        area = self.page.locator(f"#{plot}-plot .nsewdrag").first
        area.scroll_into_view_if_needed()
        return area.bounding_box()


@pytest.fixture
def open_report(browser, cli, tmp_path):
    page = browser.new_page(viewport={"width": 1280, "height": 800}, offline=True)
    problems = []
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", lambda dialog: problems.append(dialog.message))
    page.on(
        "request", lambda sent: sent.url.startswith(("file:", "data:", "blob:")) or problems.append(sent.url)
    )

    def open_report(folder):
        # Elsewhere than the run, since it must stand alone.
        path = tmp_path / "sent" / "page.html"
        assert cli("report", folder, "--output", path) == (0, f"{path}\n", "")
        page.goto(path.as_uri())
        page.wait_for_selector("body[aria-busy=false]")
        return Report(page)

    yield open_report
    page.close()
    assert problems == []


def test_the_plots_hold_the_runs_numbers_and_a_finding_leads_to_them(open_report, tmp_path):
    sketch = eventful()
    report = open_report(sketch.write(tmp_path / "run"))
    page = report.page
    assert page.locator("section").first.get_attribute("id") == "findings"
    assert report.trace("norm", "before clipping")[173] == pytest.approx(sketch.norm()[173])
    assert report.trace("norm", "after clipping")[173] == pytest.approx(1)
    assert list(report.trace("norm", "skipped")) == list(report.trace("norm", "not finite")) == [220]
    assert list(report.trace("loss", "loss").values()) == pytest.approx(sketch["loss"][1:])
    assert report.trace("worker", "rank:2")[173] == pytest.approx(sketch["workers/norm/rank:2"][173])
    assert report.trace("noise", "noise scale")[300] == pytest.approx(sketch["noise/scale"][300])
    assert report.rows() == [f"<b>{name}</b>" if name == LAYER else name for name in NAMES]
    assert report.hottest()[0].startswith(f"{LAYER}<br>step 173:")
    assert report.trace("spectrum", "step 300")[3] == 100

    page.locator(".nonfinite").get_by_text("Layer", exact=True).click()
    expect(page.locator("#layer-name")).to_have_value(NAMES[1])
    expect(page.locator("#history-plot")).to_be_in_viewport()
    page.get_by_text("Show step 173").click()
    expect(page.locator("#norm-plot")).to_be_in_viewport()
    expect(page.locator("#layer-name")).to_have_value(LAYER)
    for plot in ("loss", "norm", "heat", "history", "worker", "noise"):
        assert report.plot(plot, "layout")["xaxis"]["range"] == [132.5, 213.5]
    page.click("#whole-run")
    expect(page.locator("#range")).to_have_text("Steps 1 to 300")


def test_the_controls_work(open_report, tmp_path):
    sketch = eventful()
    report = open_report(sketch.write(tmp_path / "run"))
    page = report.page
    page.uncheck("#log-norm")
    assert report.plot("norm", "layout")["yaxis"]["type"] == "linear"
    page.check("#log-loss")
    assert report.plot("loss", "layout")["yaxis"]["type"] == "log"
    page.select_option("#other-key", "clip/factor")
    assert report.trace("other", "clip/factor")[173] == pytest.approx(sketch["clip/factor"][173])

    page.select_option("#source", "update")
    assert page.locator("#metric option").all_inner_texts() == ["ratio", "zero_fraction"]
    page.select_option("#layer-name", NAMES[0])
    assert report.trace("history", "update/ratio")[20] == pytest.approx(
        sketch[f"update/ratio/{NAMES[0]}"][20]
    )
    page.select_option("#colour", "absolute")
    assert report.plot("heat")[0]["z"][0][0] == pytest.approx(np.log10(sketch[f"update/ratio/{NAMES[0]}"][1]))
    page.select_option("#metric", "zero_fraction")
    assert set(report.trace("history", "update/zero_fraction").values()) == {0}

    page.fill("#filter", "nothing")
    expect(page.locator("#heat-plot")).to_have_text("No name contains that text.")
    page.fill("#filter", "BIAS")
    assert report.rows() == NAMES[2::2]
    box = report.area("heat")
    page.mouse.click(box["x"] + 50, box["y"] + box["height"] - 10, delay=150)
    expect(page.locator("#layer-name")).to_have_value(NAMES[-1])

    box = report.area("loss")
    page.mouse.move(box["x"] + box["width"] / 3, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 2 / 3, box["y"] + 50, steps=3)
    page.mouse.up()
    expect(page.locator("#whole-run")).to_be_visible()
    assert report.plot("worker", "layout")["xaxis"]["range"] == pytest.approx([100, 200], abs=3)


def test_thinning_hides_no_spike(open_report, tmp_path):
    sketch = Sketch(30_000, ranks=12)
    sketch.add_workers()
    # None of these is a finding, so nothing but the thinning itself keeps them.
    sketch.scale(12_345, 2.5)
    sketch.scale(20_001, 0.01)
    sketch["loss"][777] = 0.01
    sketch["workers/norm/rank:10"][29_999] *= 2.2
    report = open_report(sketch.write(tmp_path / "run", batch=7000))
    expect(report.page.locator(".finding")).to_have_count(0)
    norm = report.trace("norm", "gradient norm")
    assert len(norm) < 3100
    assert (max(norm, key=norm.get), min(norm, key=norm.get)) == (12_345, 20_001)
    assert report.trace("loss", "loss")[777] == pytest.approx(0.01)
    _, (start, end) = report.hottest()
    assert start < 12_345 < end
    assert (end - start) / 30_000 * report.area("heat")["width"] > 2
    assert report.hottest("worker")[0].startswith("rank:10")
    history = sketch[f"grad/norm/{NAMES[0]}"]
    assert max(report.trace("history", "highest").values()) == pytest.approx(history.max(), rel=0.004)
    report.page.select_option("#extreme", "low")
    assert np.min(report.plot("heat")[0]["z"]) < -1.8


def test_a_finding_in_a_long_run_leads_to_exact_steps(open_report, tmp_path):
    report = open_report(eventful(8000).write(tmp_path / "run", batch=200))
    report.page.get_by_text("Rank 2", exact=True).click()
    expect(report.page.locator("#worker-plot")).to_be_in_viewport()
    assert report.hottest()[1] == [172.5, 173.5]
    for plot, name in [("norm", "before clipping"), ("history", "grad/norm"), ("worker", "rank:2")]:
        values = report.trace(plot, name)
        assert set(values) >= set(range(133, 214))
        assert max(values, key=values.get) == 173


def test_names_stay_text(open_report, tmp_path):
    name = "</script><a href='x'>&amp;%{x}{{7*7}}"
    sketch = eventful(names=[*NAMES[:3], name])
    sketch.add(f"eval/{name}", 1)
    sketch.description["options"] = {"clip": ["<img src=x onerror=alert(1)>"]}
    report = open_report(sketch.write(tmp_path / "<i>run"))
    page = report.page
    page.select_option("#other-key", f"eval/{name}")
    expect(page.locator("h1")).to_have_text("<i>run")
    expect(page.locator(".spike")).to_contain_text(name)
    expect(page.locator("#layer-name")).to_have_value(name)
    expect(page.locator("#heat-plot .ytick").last).to_have_text(name)
    expect(page.locator("#other-plot .ytitle")).to_have_text(f"eval/{name}")
    expect(page.locator("img, svg a")).to_have_count(0)


@pytest.mark.parametrize("keys", [("loss",), ("grad/norm", "grad/norm/w")])
def test_one_bare_step_says_which_trackers_would_fill_the_page(open_report, tmp_path, keys):
    writer = RunWriter(tmp_path / "run", {})
    writer.write([Row(1, keys, np.full(len(keys), np.nan))])
    writer.close()
    page = open_report(tmp_path / "run").page
    expect(page.locator("#workers")).to_contain_text("gradmeter.track.Noise")
    expect(page.locator("#layer")).to_contain_text("MatrixNorms(spectrum=True)")


def test_a_log_gets_a_verdict_with_its_notes_folded_away(browser, cli, tmp_path):
    sketch = Sketch()
    sketch["loss"][200:] += 9
    sketch.scale(100, np.inf)
    cli("report", write_series(tmp_path / "log.csv", loss=sketch["loss"][1:], grad_norm=sketch.norm()[1:]))
    with browser.new_page(offline=True) as page:
        page.goto((tmp_path / "log.html").as_uri())
        expect(page.locator("#verdict")).to_have_text("Failure: diverged from step 200 and did not recover")
        expect(page.locator("#findings")).to_contain_text(
            "Not checked for zero_lr: no learning rate in this log"
        )
        expect(page.locator(".nonfinite")).to_be_hidden()
        page.click("#notes summary")
        page.get_by_text("Show step 100").click()
        expect(page.locator("#range")).to_contain_text("Steps 60 to 14")


def test_the_report_goes_into_the_run_folder_by_default(cli, tmp_path):
    assert cli("report", Sketch(5).write(tmp_path)).out == f"{tmp_path / 'report.html'}\n"
    assert cli("diagnose", tmp_path).code == 0
