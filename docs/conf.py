"""Sphinx's settings. To build the manual as a site, which opens at site/index.html:

python3 env/run.py sphinx-build docs site
"""

import labkit

project = "labkit"
release = labkit.__version__

extensions = ["myst_parser"]
myst_heading_anchors = 4  # so that `page.md#heading` works here as it does on GitHub
smartquotes = False  # they would turn a flag's two hyphens into a dash
highlight_language = "text"

html_theme = "furo"
html_title = f"labkit {release}"
html_show_copyright = False
html_copy_source = False
