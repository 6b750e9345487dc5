"""The report of 100,000 steps and 1,000 tensors: `python -m benchmarks.report [SRC]`.

It measures the file's size, the time to write it, and the time that Chromium takes over a zoom. `SRC` is the
`src` folder of another version, which is then measured on the same run.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from .analysis import COST, measure

ZOOMS = ["20000-70000", "1000-99000", "1194-1274", "40000-45000", ""]
ZOOM = """async (steps) => {
  const start = performance.now();
  await change({ steps });
  await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  return (performance.now() - start) / 1000;
}"""
WRITE = """
import sys
from pathlib import Path
from benchmarks import analysis

analysis.NAMES[:] = [f"blocks.{block}.layer{layer}.weight" for block in range(100) for layer in range(10)]
analysis.write_run(Path(sys.argv[1]), 100_000, tracked=False, batch=100)
"""


def time_zooms(path):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page = browser.new_page(offline=True)
        page.set_default_timeout(120_000)
        page.goto(path.as_uri())
        page.wait_for_selector("body[aria-busy=false]")
        session = page.context.new_cdp_session(page)
        session.send("Performance.enable", {"timeDomain": "threadTicks"})
        walls, cpus = [], []
        for steps in ZOOMS:
            before = cpu_seconds(session)
            walls.append(page.evaluate(ZOOM, steps))
            cpus.append(cpu_seconds(session) - before)
    for name, times in (("", walls), (", in CPU time of the page's thread", cpus)):
        print(f"A zoom of all plots{name}: median {statistics.median(times):.2f} s, most {max(times):.2f} s")


def cpu_seconds(session):
    metrics = session.send("Performance.getMetrics")["metrics"]
    return next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")


def main(other=None):
    versions = {"this version": Path(__file__).parents[1] / "src"}
    if other:
        versions = {"the other version": Path(other), **versions}
    with tempfile.TemporaryDirectory() as folder:
        run, path = Path(folder, "run"), Path(folder, "report.html")
        for number, (name, source) in enumerate(versions.items()):
            os.environ["PYTHONPATH"] = str(source)
            if not number:  # The older version writes the run, so that both can read it.
                subprocess.run([sys.executable, "-c", WRITE, run], cwd=source.parent, check=True)
            cost = COST.format(*measure("report", run, "--output", path))
            print(f"{name}: {cost}, a file of {path.stat().st_size / 1e6:.2f} MB", flush=True)
        time_zooms(path)


if __name__ == "__main__":
    main(*sys.argv[1:])
