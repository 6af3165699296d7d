import inspect
import re
import runpy
import subprocess
import sys

import pytest
from helpers import KEEP_SIMULATORS, ROOT, python

import labkit
from labkit.config.settings import Config

pytestmark = pytest.mark.untimed

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.mark.timeout(400)  # one of them downloads a language model
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_a_pages_examples_run_as_one_script(page, tmp_path):
    if re.search(r"\btorch\b", "".join(examples(page))):
        pytest.importorskip("torch")
    with python("\n".join([KEEP_SIMULATORS, *examples(page)]), tmp_path) as script:
        script.communicate()
    assert script.returncode == 0


def test_the_site_builds_with_no_warnings_and_can_be_searched(tmp_path):
    """Sphinx warns of a link to a heading that does not exist, and of a page that the index leaves out."""
    command = [sys.executable, "-m", "sphinx", "--quiet", "--fail-on-warning", ROOT / "docs", tmp_path]
    build = subprocess.run(command, capture_output=True, text=True)
    assert build.returncode == 0, build.stderr
    assert (tmp_path / "search.html").exists()
    assert '"allreduc"' in (tmp_path / "searchindex.js").read_text("utf-8")  # it holds the stems of words


def test_the_parts_that_follow_from_the_code_are_up_to_date():
    refreshed = runpy.run_path(str(ROOT / "docs/refresh.py"))["refreshed"]
    stale = [page.name for page in PAGES if refreshed(page.read_text("utf-8")) != page.read_text("utf-8")]
    assert stale == [], "run docs/refresh.py"


def test_the_source_files_that_the_manual_names_exist():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    files = set(re.findall(r"`((?:\w+/)+\w+\.py)`", text))
    assert [file for file in files if not ((ROOT / file).exists() or (ROOT / "labkit" / file).exists())] == []


def test_links_lead_somewhere():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"]\(([^):#]+)[#)]", page.read_text("utf-8"))
    ]
    assert [link for page, link in links if not (page.parent / link).exists()] == []


def test_every_public_name_has_an_entry():
    names = [f"labkit.{name}" for name in labkit.__all__ if not inspect.ismodule(getattr(labkit, name))]
    for module in labkit.kvstore, labkit.nn, labkit.optimizer:
        names += [f"{module.__name__}.{name}" for name in module.__all__]
    for kind in labkit.Run, labkit.Comm, labkit.Lab, labkit.kvstore.KVStore:
        names += [f"{kind.__name__}.{name}" for name in dir(kind) if name[0] != "_"]
    text = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in names if f"### `{name}`" not in text] == []


def test_every_setting_has_a_row():
    text = (ROOT / "docs/settings.md").read_text("utf-8")
    names = [*Config.model_fields, *labkit.VirtualCluster.model_fields]
    assert [name for name in names if f"| `{name}` |" not in text] == []
