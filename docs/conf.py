"""The Sphinx configuration of the site, which `make docs` builds into `build/site`.

The source directory is the repository's root, so that relative links resolve as they do there.
The README is the home page, and the pages that its tables link to form the navigation.
"""

import re
import shutil
import textwrap
from pathlib import Path

import click

from streamscale import __version__
from streamscale.cli import command_group

REFERENCE_PAGES = [
    f"docs/reference/{name}"
    for name in ("functions", "scaler", "results", "errors", "sklearn", "torch", "commands")
]

project = "streamscale"
release = __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

root_doc = "README"
include_patterns = ["README.md", "data/README.md", "docs/**"]
exclude_patterns = [".*", "build"]  # not even searched
default_role = "literal"
smartquotes_action = "D"  # only dashes, since the quotes in docstrings belong to Python strings
myst_heading_anchors = 6

autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_mock_imports = ["torch"]
autodoc_typehints = "none"  # the docstrings describe the types
napoleon_google_docstring = False
napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_copy_source = False
html_show_copyright = False
html_use_index = False


def format_toctree(caption, pages):
    return "\n".join(["", "```{toctree}", ":hidden:", f":caption: {caption}", *pages, "```", ""])


def format_navigation(readme):
    """Return a toctree for each section of `readme` that has a table of pages."""
    toctrees = []
    for section in re.split(r"^#+ ", readme, flags=re.MULTILINE):
        heading, *lines = section.split("\n")
        table = "\n".join(line for line in lines if line.startswith("|"))
        if pages := re.findall(r"\]\((docs/[\w-]+)\.md\)", table):
            toctrees.append(format_toctree(heading, dict.fromkeys(pages)))
    return "".join(toctrees) + format_toctree("API reference", REFERENCE_PAGES)


def format_command_help():
    """Return a section with the `--help` of each command."""
    parent = click.Context(
        command_group, info_name="streamscale", terminal_width=80, **command_group.context_settings
    )
    sections = []
    for name, command in command_group.commands.items():
        text = command.get_help(click.Context(command, parent, name))
        sections.append(f"\n{name}\n{'-' * len(name)}\n\n.. code-block:: text\n\n")
        sections.append(textwrap.indent(text, "   ") + "\n")
    return "".join(sections)


def append_generated_text(app, page, source):
    if page == root_doc:
        source[0] += format_navigation(source[0])
    elif page == "docs/reference/commands":
        source[0] += format_command_help()
    elif page == "data/README":  # the tutorial links to it
        source[0] = f"---\norphan: true\n---\n{source[0]}"


def copy_home_page(app, error):
    if error is None:
        shutil.copy(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app):
    app.connect("source-read", append_generated_text)
    app.connect("build-finished", copy_home_page)
