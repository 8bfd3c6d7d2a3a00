"""A kind of condition that a user defines works everywhere, without a change to the library."""

from pathlib import Path

import pytest
import torch
from helpers import TINY_OPTIONS, create_image_set, write_images

from miniddpm.all import *
from miniddpm.recipes.conditions import CONDITIONS

pytestmark = pytest.mark.usefixtures("define_conditions")


@pytest.fixture
def define_conditions():
    registered = dict(CONDITIONS)

    class Threshold(DerivedCondition):
        name = "threshold"

        def degrade(self, images):  # not linear, so it does not commute with the codec
            return 255 * (images[:, :1, ::2, ::2] > 100).float()

    class Brightness(ComputedCondition):
        name = "brightness"

        def compute_values(self, items):
            return items.mean((1, 2, 3))

    yield
    CONDITIONS.clear()
    CONDITIONS.update(registered)


def test_nonlinear_condition_is_the_same_in_training_and_sampling():
    data = create_image_set(shape=(3, 8, 8))
    job = Training(data, "run", cond="threshold", **TINY_OPTIONS)
    condition, user_input = job.run.condition, (255 * (data.items[:2, :1, ::2, ::2] > 100)).byte()
    actual = condition.encode(condition.parse_inputs(user_input).read([0, 1]))
    torch.testing.assert_close(actual, condition.get_network_inputs(job.data, [0, 1]))
    assert actual.shape == (2, 1, 8, 8)


@pytest.mark.parametrize("kind, has_vae", [("threshold", False), ("threshold", True), ("brightness", False)])
@pytest.mark.figures
def test_custom_condition_trains_samples_and_fine_tunes(kind, has_vae, tiny_vae):
    train(write_images("photos"), "run", cond=kind, size=8, vae=tiny_vae if has_vae else None, steps=1, **TINY_OPTIONS)
    share("run", "public")
    cond = [90.0] if kind == "brightness" else torch.zeros(1, 1, 4, 4, dtype=torch.uint8)
    assert load_run("public").sample(cond=cond, steps=1).images.shape == (1, 3, 8, 8)
    assert Training(out="tuned", start="run", steps=1).run.condition.kind == kind
    assert Training("photos", "run", resume=True).run.condition.kind == kind
    assert f"| Condition | {kind} |" in Path("public/README.md").read_text()


def test_run_of_undefined_condition_names_the_kind():
    train(create_image_set(), "run", cond="brightness", steps=1, **TINY_OPTIONS)
    del CONDITIONS["brightness"]
    with pytest.raises(ValueError, match="Unknown kind of condition 'brightness'.*define its class"):
        load_run("run")


def test_custom_condition_replaces_neither_a_builtin_kind_nor_the_datas_condition():
    with pytest.raises(ValueError, match="'colourise' belongs to"):

        class Duplicate(DerivedCondition):
            name = "colourise"

    with pytest.raises(ValueError, match="condition of its own"):
        Training(ImageSet(create_image_set().items, cond=torch.rand(40)), "run", cond="brightness")
