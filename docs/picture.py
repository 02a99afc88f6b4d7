"""Redraws the README's picture from the page that `compare --html` writes. It needs Chromium."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

DOCS = Path(__file__).resolve().parent

with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
    page_file = Path(folder) / "page.html"
    command = ["compare", "measurements/h100_4x8_allreduce.csv", "--html", str(page_file)]
    subprocess.run([sys.executable, "-m", "simflow", *command], cwd=DOCS.parent, check=True)
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(viewport={"width": 720, "height": 900}, device_scale_factor=2)
    page.goto(page_file.as_uri())
    page.locator(".js-plotly-plot").first.screenshot(path=DOCS / "compare.png")
