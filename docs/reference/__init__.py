"""From the code to the Markdown of the reference pages. docs/refresh.py puts it in its place.

Nothing here may depend on the terminal, the folder or the version of Python, because a test compares the
result with the pages. So signatures leave out annotations, and argparse's own layout is not used.
"""
