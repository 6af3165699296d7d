import ast
import os
import re
import shutil
from pathlib import Path

import nbformat
import pytest
from helpers import KEEP_SIMULATORS, ROOT, until
from jupyter_client.manager import start_new_kernel
from lessons import SOLUTIONS, release
from nbclient import NotebookClient
from traitlets.config import PyFileConfigLoader

pytestmark = pytest.mark.untimed

each_lesson = pytest.mark.parametrize("solution", SOLUTIONS, ids=lambda path: path.stem)

# The lesson that first uses one of these must explain it there, which the lessons show by italics.
TERMS = """
activations; Adam; allgather; allreduce; asynchronous; backup workers; bandwidth; barrier; bfloat16;
bottleneck; bubble; bucket; checkpoint; collective; compressor; DDP; DiLoCo; epoch; error feedback; FLOP;
FSDP; global batch; goodput; GPipe; gradient; host; InfiniBand; jitter; kvstore; latency; layout;
loss scale; master copy; MFU; micro-batches; momentum; MTBF; NVLink; optimizer; optimizer state; overlap;
parameter server; profile; rank; recomputation; reduce-scatter; replica; residual; shard; span; staleness;
straggler; sweep; throughput; timeline; tokens; transformer; verdict; virtual cluster; warm-up; ZeRO
"""


def execute(notebook, folder, tmp_path):
    shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks")
    notebook.cells.insert(0, nbformat.v4.new_code_cell(KEEP_SIMULATORS))
    NotebookClient(notebook, timeout=170, resources={"metadata": {"path": tmp_path / folder}}).execute()
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def written(cell, stream):
    return "".join(output.text for output in cell.outputs if output.get("name") == stream)


def is_graded(cell):
    return cell.metadata.get("nbgrader", {}).get("grade", False)


@each_lesson
def test_a_solution_passes_and_its_claims_hold_on_the_virtual_cluster(solution, tmp_path):
    notebook = nbformat.read(solution, 4)
    for cell in notebook.cells:
        cell.source = re.sub(r"^cluster = None", "cluster = labkit.VirtualCluster()", cell.source, flags=re.M)
    claims = f"__import__('runpy').run_path({str(Path(__file__).with_name('claims.py'))!r})"
    notebook.cells.append(nbformat.v4.new_code_cell(f"{claims}['lesson_{solution.name[:2]}'](**globals())"))
    cells = execute(notebook, "notebooks/solutions", tmp_path)
    assert [written(cell, "stderr") for cell in cells] == [""] * len(cells)
    assert {written(cell, "stdout").splitlines()[-1] for cell in filter(is_graded, cells)} == {"Right."}

    # A widget is gone when the lesson is opened again, and shows an error. The dashboard leaves a picture.
    for cell in cells:
        kinds = [kind for output in cell.outputs for kind in output.get("data", {})]
        assert "labkit.Lab(" in cell.source or not any("widget" in kind for kind in kinds)


@pytest.mark.parametrize(
    "solution",
    [
        pytest.param(path, marks=() if path.name[:2] in ("01", "03") else pytest.mark.long)
        for path in SOLUTIONS
    ],
    ids=lambda path: path.stem,
)
def test_a_students_copy_runs_to_the_end_and_earns_no_marks(solution, tmp_path):
    cells = execute(nbformat.read(ROOT / "notebooks" / solution.name, 4), "notebooks", tmp_path)
    assert [written(cell, "stderr")[:16] for cell in cells] == [
        "Not answered yet" * is_graded(c) for c in cells
    ]
    shown = [output.get("data", {}) for cell in cells for output in cell.outputs]
    assert any("image/png" in data for data in shown)
    assert any("labkit-snapshot" in data.get("text/html", "") for data in shown)  # of the dashboard


@each_lesson
def test_a_lesson_has_its_parts_and_is_stored_without_outputs(solution):
    notebook = nbformat.read(ROOT / "notebooks" / solution.name, 4)
    assert notebook == release["for_students"](solution), "run notebooks/solutions/release.py"
    assert not any(cell.get("outputs") for cell in nbformat.read(solution, 4).cells)
    text = "\n".join(cell.source for cell in notebook.cells)
    assert [
        part for part in ("**Aim.**", "**Predict", "labkit.Lab(", "## Exercise") if part not in text
    ] == []
    assert len(re.findall(r"^cluster = ", text, re.M)) == 1
    assert (ROOT / "notebooks" / re.search(r"]\((figures/.*?)\)", text)[1]).is_file()
    assert "SOLUTION" not in text


def names_bound_by(node):
    """Less those inside a function, a class or a comprehension."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.comprehension):
        return set()
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return {node.id}
    return set().union(*map(names_bound_by, ast.iter_child_nodes(node)))


@each_lesson
def test_no_cell_changes_what_another_made_so_any_can_run_again(solution):
    seen = set()
    for cell in nbformat.read(solution, 4).cells:
        if cell.cell_type == "code":
            names = names_bound_by(ast.parse(cell.source))
            assert names & seen == set()
            seen |= names


def test_a_term_is_explained_where_it_is_first_used():
    cells = [cell for path in SOLUTIONS for cell in nbformat.read(path, 4).cells]
    texts = [re.sub(r"`.*?`", "", cell.source) for cell in cells if cell.cell_type == "markdown"]
    unexplained = []
    for term in re.split(r";\s", TERMS.strip()):
        flags = re.I if term.islower() else 0
        first = next(text for text in texts if re.search(rf"\b{term}s?\b", text, flags))
        if not re.search(rf"(?<!\*)\*{term}s?\*", first, flags):
            unexplained.append(term)
    assert unexplained == []


def test_interrupting_the_kernel_stops_a_sweep_and_the_rest_of_its_cell(tmp_path):
    source = """
import labkit
labkit.sweep({"seed": list(range(50))}, epochs=5000, cluster=labkit.VirtualCluster())
print("the cell went on")
"""
    manager, kernel = start_new_kernel(cwd=tmp_path, env=os.environ | {"LABKIT_RUNS": str(tmp_path / "runs")})
    try:
        request = kernel.execute(source)
        until(lambda: any(tmp_path.glob("runs/*")), 60)
        manager.interrupt_kernel()
        replies = iter(lambda: kernel.get_shell_msg(timeout=60), None)
        reply = next(each["content"] for each in replies if each["parent_header"]["msg_id"] == request)
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel()
    assert (reply["status"], reply["ename"]) == ("error", "KeyboardInterrupt")
    assert "interrupted after 0 of 50 runs" in reply["evalue"]


def test_an_nbgrader_course_gets_each_lesson_with_its_files(tmp_path):
    release["write_course"](tmp_path)
    assert sorted(os.listdir(tmp_path / "source")) == [path.stem for path in SOLUTIONS]
    assert PyFileConfigLoader("nbgrader_config.py", str(tmp_path)).load_config().Execute.timeout > 90
    lesson = SOLUTIONS[8]
    folder = tmp_path / "source" / lesson.stem
    assert "### BEGIN SOLUTION" in (folder / lesson.name).read_text("utf-8")
    assert (folder / "samples/ddp/train.py").is_file()
    assert (folder / "figures/your-job.svg").is_file()
    assert len(list((folder / "samples/torch-ddp").iterdir())) == 3
