"""Build the documentation site into _docs with nbdev and Quarto, then check its links."""

import ast
import re
import shutil
import subprocess
import sys
import tempfile
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

import nbformat

ROOT = Path(__file__).parents[1]


def list_public_methods(definition: ast.ClassDef) -> list[str]:
    "Return the names of a class's public methods that have a docstring."
    methods = [node for node in definition.body if isinstance(node, ast.FunctionDef) and ast.get_docstring(node)]
    return [method.name for method in methods if not method.name.startswith("_")]


def document_methods(path: Path) -> None:
    "Insert each exported cell's source, and `show_doc` cells for its public methods, into the notebook at `path`."
    notebook = nbformat.read(path, 4)
    for index, cell in reversed(list(enumerate(notebook.cells))):
        if cell.source.startswith("#| export"):
            code = cell.source.partition("\n")[2]
            cell.source = cell.source.replace("if TYPE_CHECKING:", "if True:")  # `show_doc` evaluates annotations
            details_html = f"<details open><summary>Source</summary>\n\n```python\n{code}\n```\n\n</details>"
            if re.search(r"^(def|class) ", code, re.MULTILINE):
                notebook.cells.insert(index + 1, nbformat.v4.new_markdown_cell(details_html))
            notebook.cells[index + 1 : index + 1] = [
                nbformat.v4.new_code_cell(
                    f"show_doc({class_node.name}.{method}, name='{class_node.name}.{method}', title_level=4)"
                )
                for class_node in ast.parse(cell.source).body
                if isinstance(class_node, ast.ClassDef) and not class_node.name.startswith("_")
                for method in list_public_methods(class_node)
            ]
    nbformat.write(notebook, path)


def build_site(site: Path) -> None:
    "Build into `site` from a project copy with the README and docs/ under nbs/, the only directory nbdev reads."
    with tempfile.TemporaryDirectory() as name:
        project_copy = Path(name)
        for source, destination in (("nbs", "nbs"), ("docs", "nbs/docs"), ("miniddpm", "miniddpm")):
            shutil.copytree(ROOT / source, project_copy / destination)
        shutil.copy(ROOT / "pyproject.toml", project_copy)
        for source, destination in (("README.md", "index.md"), ("CHANGELOG.md", "CHANGELOG.md")):
            shutil.copy(ROOT / source, project_copy / "nbs" / destination)
        for page in (project_copy / "nbs").rglob("*.md"):
            text = re.sub(r"\]\((\.\./)?nbs/", r"](\1", page.read_text(encoding="utf-8"))
            page.write_text(re.sub(r"\A# (.*)", r'---\ntitle: "\1"\n---', text), encoding="utf-8")
        for notebook in (project_copy / "nbs").rglob("*.ipynb"):
            document_methods(notebook)
        # One worker: concurrent Quarto processes can fail on the lock of their shared cache.
        subprocess.run([Path(sys.executable).with_name("nbdev-docs"), "--n-workers", "1"], cwd=project_copy, check=True)
        shutil.rmtree(site, ignore_errors=True)
        shutil.copytree(project_copy / "_docs", site)


class PageParser(HTMLParser):
    def __init__(self, path: Path):
        super().__init__()
        self.links: list[str] = []
        self.anchors = {""}
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.links += [value for key, value in attrs if key in ("href", "src") and value]
        self.anchors |= {value for key, value in attrs if key == "id" and value}


def find_broken_links(site: Path) -> list[str]:
    pages = {path.resolve(): PageParser(path) for path in site.rglob("*.html")}
    broken = []
    for path, page in pages.items():
        for link in map(urlsplit, page.links):
            if link.scheme or link.netloc:
                continue
            base_directory = site if link.path.startswith("/") else path.parent
            target = (base_directory / unquote(link.path).lstrip("/")).resolve() if link.path else path
            if not target.exists() or (target in pages and unquote(link.fragment) not in pages[target].anchors):
                broken.append(f"{path.relative_to(site)}: {link.geturl()}")
    return broken


if __name__ == "__main__":
    if not shutil.which("quarto"):
        sys.exit("The site needs Quarto on the PATH: see docs/contributing.md.")
    build_site(ROOT / "_docs")
    if broken := find_broken_links(ROOT / "_docs"):
        sys.exit("Broken links:\n" + "\n".join(broken))
    print("The site is in _docs, and has no broken links.")
