"""Fail unless the package is exactly what the notebooks export, and the notebooks are clean. Modifies no files."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def read_sources(root: Path) -> dict[Path, bytes]:
    paths = [*root.glob("miniddpm/**/*.py"), *root.glob("nbs/**/*.ipynb")]
    return {path.relative_to(root): path.read_bytes() for path in paths if ".ipynb_checkpoints" not in path.parts}


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        project_copy = Path(name)
        shutil.copytree(ROOT / "nbs", project_copy / "nbs")
        (project_copy / "miniddpm").mkdir()  # empty, to detect modules that have no notebook
        for path in ("pyproject.toml", "miniddpm/__init__.py"):
            shutil.copy(ROOT / path, project_copy / path)
        for command in ("nbdev-clean", "nbdev-export"):
            subprocess.run([Path(sys.executable).with_name(command)], cwd=project_copy, check=True)
        actual, expected = read_sources(ROOT), read_sources(project_copy)
    if stale := sorted(str(path) for path in actual.keys() | expected.keys() if actual.get(path) != expected.get(path)):
        sys.exit(f"Out of sync with the notebooks: {', '.join(stale)}. Run `make export`.")
    print("The exports match the notebooks.")


if __name__ == "__main__":
    main()
