import sys
import urllib.error
import urllib.request

import pytest
from browser import CHROMIUM, dashboard, drag, jupyterlab
from playwright.sync_api import expect

import labkit


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on the PATH, or $CHROMIUM")
def test_start_steer_and_stop_in_real_jupyterlab(tmp_path):
    with jupyterlab([sys.executable, "-m", "labkit"], tmp_path) as server, dashboard(server) as page:
        assert server["url"].startswith("http://127.0.0.1:")
        with pytest.raises(urllib.error.HTTPError, match="403"):
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(server["url"] + "api/contents")
        plots, status = page.locator(".labkit-plots"), page.locator(".labkit-status")

        def plots_change():
            before = plots.screenshot()
            for _ in range(3):
                expect(plots).not_to_have_attribute("src", plots.get_attribute("src"), timeout=60_000)
            return plots.screenshot() != before

        page.get_by_role("button", name="Start", exact=False).filter(has_text="Start").click()
        expect(status).to_contain_text("samples/s", timeout=60_000)
        assert plots_change()
        drag(page, "lr", 0.25)
        assert plots_change()
        shown = float(page.locator(".labkit-lr .widget-readout").inner_text())
        page.get_by_role("button").filter(has_text="Stop").click()
        expect(status).to_contain_text("stopped", timeout=30_000)
    (run,) = map(labkit.load, (tmp_path / "runs").iterdir())
    assert run.status == "stopped"
    assert run.steps.lr.unique().tolist() == [0.01, pytest.approx(shown, rel=0.05)]
    assert shown < 0.002
