import ast
import importlib
import inspect

import pytest
from helpers import ROOT, run_python

import miniddpm.all
from miniddpm.all import Callback

PACKAGE = ROOT / "miniddpm"
BASE_MODULES = {
    "acceleration",
    "checks",
    "display",
    "files",
    "graphs",
    "hardware",
    "modes",
    "optimisers",
    "options",
    "plots",
    "randomness",
    "tensors",
    "winograd",
}
ALLOWED_IMPORTS = {
    "learner": set(),
    "callbacks": {"learner"},
    "diffusion": set(),
    "models": {"diffusion"},
    "data": set(),
    "evaluation": set(),
    "recipes": {"learner", "callbacks", "diffusion", "models", "data", "evaluation"},
    "cli": {"recipes", "__version__"},
    "__main__": {"cli"},
}
MODULES = [path.relative_to(PACKAGE).with_suffix("") for path in sorted(PACKAGE.rglob("*.py"))]


def iterate_imported_subpackages(module):
    "Yield the first component after `miniddpm.` of each import in `module`, including function-level imports."
    for node in ast.walk(ast.parse((PACKAGE / module).with_suffix(".py").read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.names[0].name != "*"
            prefix = ["miniddpm", *module.parts[: -node.level]] if node.level else []
            parts = [*prefix, *(node.module or "").split("."), node.names[0].name]
            if parts[0] == "miniddpm":
                yield next(part for part in parts[1:] if part)


@pytest.mark.parametrize("module", [m for m in MODULES if m.name not in ("all", "__init__", "_modidx")], ids=str)
def test_imports_follow_layer_order(module):
    subpackage = module.parts[0]
    assert subpackage in BASE_MODULES or subpackage in ALLOWED_IMPORTS
    assert set(iterate_imported_subpackages(module)) <= {subpackage} | BASE_MODULES | ALLOWED_IMPORTS.get(
        subpackage, set()
    )


def test_slow_libraries_are_imported_lazily():
    loaded = run_python("-c", "from miniddpm.all import *; import sys; print(*sys.modules)").split()
    slow = {
        "fastprogress",
        "torcheval",
        "matplotlib",
        "diffusers",
        "timm",
        "accelerate",
        "torchvision",
        "torch._dynamo",
    }
    assert not slow & set(loaded)


def test_help_does_not_import_torch():
    code = "import sys\nfrom miniddpm.cli import main\ntry: main(['train', '--help'])\nfinally: print(*sys.modules)"
    output = run_python("-c", code).split()
    assert "--resume" in output and "torch" not in output


def test_every_public_name_is_documented():
    for module in MODULES:
        if not module.name.startswith("_"):
            loaded = importlib.import_module(".".join(["miniddpm", *module.parts]))
            for name in loaded.__all__:
                item = getattr(loaded, name)
                if inspect.isclass(item) or inspect.isfunction(item):
                    assert item.__doc__, name
    assert {"Learner", "ddim_step", "def_device", "load_run"} <= set(miniddpm.all.__all__)


def iterate_classes():
    for module in MODULES:
        if not module.name.startswith("_"):
            loaded = importlib.import_module(".".join(["miniddpm", *module.parts]))
            yield from (x for x in vars(loaded).values() if inspect.isclass(x) and x.__module__ == loaded.__name__)


def test_no_class_has_a_private_base():
    assert not [cls for cls in iterate_classes() if any(base.__name__.startswith("_") for base in cls.__bases__)]


def test_stored_keys_do_not_depend_on_class_names():
    stateful = [cls for cls in iterate_classes() if hasattr(cls, "state_dict") or hasattr(cls, "resume_settings")]
    keys = [vars(cls).get("state_key") for cls in stateful if issubclass(cls, Callback) and cls.__name__[0] != "_"]
    expected = """AccelerateCB AugmentCB BaseSchedCB BatchSchedCB BatchTransformCB EMACB EarlyCopyCB EpochSchedCB
        KeepBestCB MetricsCB MixedPrecision MomentMatchingCB PerceptualLossCB ProgressCB SaveModelCallback
        SelfPerceptualLossCB TimedSchedCB TrackerCB Update"""
    assert sorted(map(str, keys)) == sorted(expected.split())
