"""What the source says of a name: its docstring, and what each member of a class is for."""

import ast
import inspect
import textwrap
from functools import cache
from itertools import pairwise
from typing import Any

from reference.markdown import fenced, with_links


def as_markdown(docstring: str) -> str:
    """A paragraph that starts with `>>>` is an example, which pytest runs where it is written."""
    paragraphs = inspect.cleandoc(docstring).split("\n\n")
    return "\n\n".join(
        fenced(paragraph, "pycon") if paragraph.startswith(">>>") else with_links(paragraph)
        for paragraph in paragraphs
    )


@cache
def members_of(kind: type) -> dict[str, str]:
    """The docstring of each public member that has one, in the source's order and the base classes' first.

    An attribute's docstring is the string under it, which Python does not keep. So this reads the source.
    """
    members: dict[str, str] = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("labkit."):
            members |= _documented(_body_of(base))
    return {name: docstring for name, docstring in members.items() if not name.startswith("_")}


def _body_of(kind: type) -> list[ast.stmt]:
    definition: Any = ast.parse(textwrap.dedent(inspect.getsource(kind))).body[0]
    return definition.body


def _documented(body: list[ast.stmt]) -> dict[str, str]:
    docstrings = {}
    for statement, following in pairwise([*body, None]):
        match statement, following:
            case ast.FunctionDef(name="__init__", body=inner), _:
                docstrings |= _documented(inner)
            case ast.FunctionDef(name=name), _ if docstring := ast.get_docstring(statement):
                docstrings[name] = docstring
            case (
                ast.AnnAssign(target=ast.Name(id=name) | ast.Attribute(attr=name))
                | ast.Assign(targets=[ast.Name(id=name) | ast.Attribute(attr=name)]),
                ast.Expr(value=ast.Constant(value=str(docstring))),
            ):
                docstrings[name] = docstring
    return docstrings
