import re
import runpy

import pytest
from helpers import ROOT, python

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
    with python("\n".join(examples(page)), tmp_path) as script:
        script.communicate()
    assert script.returncode == 0


def test_the_tables_that_follow_from_the_code_are_up_to_date():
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


def test_every_public_name_and_setting_is_documented():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    classes = labkit.Run, labkit.Comm, labkit.Lab, labkit.kvstore.KVStore
    names = [
        *labkit.__all__,
        *labkit.nn.__all__,
        *(name for kind in classes for name in dir(kind) if name[0] != "_"),
    ]
    names += [*Config.model_fields, *labkit.VirtualCluster.model_fields]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", text)] == []
