"""`labkit lab` in headless Chromium."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager

from helpers import until
from hosts import end, free_port
from playwright.sync_api import sync_playwright

NAMES = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome", "chrome")
CHROMIUM = next(filter(None, map(shutil.which, NAMES)), None)
OFFLINE = [
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
]
READY = "To access the server"  # JupyterLab says so once it has written its jpserver file
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@contextmanager
def jupyterlab(command, folder):
    """Run `labkit lab` in a folder, with settings of its own. Yield what it says of itself."""
    home = folder / ".jupyter"
    names = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = os.environ | dict.fromkeys(names, str(home)) | {"LABKIT_RUNS": str(folder / "runs")}
    options = ["lab", "--no-browser", "--port", str(free_port()), *OFFLINE]
    with (folder / "jupyter.log").open("w") as log:
        server = subprocess.Popen([*command, *options], cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        until(lambda: READY.encode() in (folder / "jupyter.log").read_bytes(), 60)
        yield json.loads(next(home.glob("jpserver-*.json")).read_text())
    finally:
        end(server)


@contextmanager
def dashboard(server, height=768, density=1):
    """Open the address that the server gives, and run the first cell."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        page = browser.new_page(viewport={"width": 1366, "height": height}, device_scale_factor=density)
        page.set_default_timeout(60_000)
        page.goto(f"{server['url']}?token={server['token']}")
        page.get_by_text("| Idle").wait_for()
        page.locator(".jp-Notebook .jp-CodeCell .cm-content").first.click()
        page.keyboard.press("Control+Enter")
        page.locator(".labkit-plots").wait_for()
        yield page
        browser.close()


def drag(page, control, fraction):
    """Move a slider's handle to a fraction of its length."""
    track = page.locator(f".labkit-{control} .noUi-base").bounding_box()
    page.locator(f".labkit-{control} .noUi-handle").hover()
    page.mouse.down()
    page.mouse.move(track["x"] + fraction * track["width"], track["y"], steps=4)
    page.mouse.up()
