"""Make the students' notebooks from the worked solutions, which are the ones to edit.

python notebooks/solutions/release.py            # rewrites notebooks/*.ipynb
python notebooks/solutions/release.py COURSE     # writes an nbgrader course, with an assignment a lesson
"""

import re
import shutil
import sys
from pathlib import Path

import nbformat

HERE = Path(__file__).parent
SOLUTIONS = sorted(HERE.glob("*.ipynb"))
ANSWER = re.compile(r"^( *)### BEGIN SOLUTION$.*?### END SOLUTION$", re.M | re.S)
NBGRADER_CONFIG = """c = get_config()
c.Execute.timeout = 180  # seconds for one cell; nbgrader's own 30 are too few for a sweep
"""


def relocated(solution):
    """Without outputs, and with its figures and samples beside it."""
    notebook = nbformat.read(solution, 4)
    for cell in notebook.cells:
        cell.source = re.sub(r"\.\./(figures|samples)/", r"\1/", cell.source)
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = [], None
    return notebook


def for_students(solution):
    notebook = relocated(solution)
    for cell in notebook.cells:
        cell.source = ANSWER.sub(r"\1# YOUR CODE HERE\n\1raise NotImplementedError()", cell.source)
    return notebook


def write_assignment(solution, course):
    (folder := course / "source" / solution.stem).joinpath("figures").mkdir(parents=True, exist_ok=True)
    if (folder / solution.name).exists():
        print(f"{folder / solution.name} is there already, and is left alone.")
        return
    nbformat.write(relocated(solution), folder / solution.name)
    for name in re.findall(r"\.\./((?:figures|samples)/[\w.-]+)", solution.read_text("utf-8")):
        if (HERE.parent / name).is_dir():
            shutil.copytree(HERE.parent / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(HERE.parent / name, folder / name)


def write_course(course):
    for solution in SOLUTIONS:
        write_assignment(solution, course)
    if not (config := course / "nbgrader_config.py").exists():
        config.write_text(NBGRADER_CONFIG, "utf-8")


if __name__ == "__main__":
    if sys.argv[1:]:
        write_course(Path(sys.argv[1]))
    else:
        for solution in SOLUTIONS:
            nbformat.write(for_students(solution), HERE.parent / solution.name)
