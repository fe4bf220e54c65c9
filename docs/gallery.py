"""A MkDocs hook that renders the notebooks of examples/, with their saved outputs, and a gallery of their plots.

It also makes a page of the changelog, which lies outside docs/ as they do.
"""

import re
from pathlib import Path

import nbformat
from mkdocs.structure.files import File
from nbconvert import MarkdownExporter

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "examples").glob("[0-9]*.ipynb"))
_LINK = re.compile(r"\]\(((?:\.\./)*)\.\./examples/(\d\w+)\.ipynb\)")


def on_config(config):
    section = next(entry["Notebooks"] for entry in config.nav if isinstance(entry, dict) and "Notebooks" in entry)
    section[1:] = [f"notebooks/{path.stem}.md" for path in NOTEBOOKS]


def on_files(files, config):
    def add(name, content):
        files.append(File.generated(config, f"notebooks/{name}", content=content))

    gallery = ["# Gallery", "Each notebook is a file in `examples/`, and runs from any folder."]
    for path in NOTEBOOKS:
        notebook = nbformat.read(path, as_version=4)
        page, resources = MarkdownExporter().from_notebook_node(notebook, {"unique_key": path.stem})
        title, introduction, *_ = notebook.cells[0].source.split("\n\n")
        add(f"{path.stem}.md", f"{page}\n\n[Download this notebook]({path.name})\n")
        add(path.name, path.read_bytes())
        for name, image in resources["outputs"].items():
            add(name, image)
        title, plot = title.removeprefix("# "), next(iter(resources["outputs"]))
        gallery += [f"## [{title}]({path.stem}.md)", introduction, f"[![{title}]({plot})]({path.stem}.md)"]
    add("index.md", "\n\n".join(gallery))
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8").replace("](docs/", "](")
    files.append(File.generated(config, "changelog.md", content=changelog))


def on_page_markdown(markdown, **_):
    """A page links to the file of a notebook or the changelog. In the manual, that leads to its page."""
    return _LINK.sub(r"](\1notebooks/\2.md)", markdown).replace("../CHANGELOG.md", "changelog.md")
