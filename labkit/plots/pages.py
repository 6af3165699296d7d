"""All of labkit's HTML is made here, from the Jinja templates in `templates/`.

Jinja escapes every value, so a run's name or an error's message is shown as text, whatever it holds.
Import this module only where a page is wanted, since most runs never need Jinja.
"""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

_TEMPLATES = Environment(
    loader=PackageLoader("labkit.plots"),
    autoescape=True,
    undefined=StrictUndefined,  # a misspelt name raises, rather than leaving a gap in the page
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)


def render(template: str, **values: Any) -> str:
    """Fill in a template.

    >>> render("dashboard/python.html", line="train(name='<b>')")
    '<code>train(name=&#39;&lt;b&gt;&#39;)</code>'
    """
    return _TEMPLATES.get_template(template).render(values)
