"""A resume continues the same training, or raises an error."""

from pathlib import Path

import pytest
import torch
from helpers import (
    TINY_OPTIONS,
    assert_same_weights,
    create_batches,
    create_callback,
    create_dls,
    create_image_set,
    create_mlp,
    create_raising_callback,
    write_images,
)
from torch import nn

from miniddpm.all import *


def create_learner(directory, *cbs):
    model = create_mlp(nn.Dropout(0.1))
    model[0].requires_grad_(False)
    return Learner(model, create_dls(), cbs=[SaveModelCallback(directory), *cbs], opt_func=torch.optim.AdamW, lr=0.01)


def interrupt_fit(directory, *cbs):
    with pytest.raises(TimeoutError):
        create_learner(directory, *cbs).fit(
            5, cbs=create_raising_callback("before_epoch", TimeoutError, lambda learn: learn.epoch == 3)
        )


def create_epoch_callback(epoch, action):
    return create_callback("before_epoch", lambda learn: learn.epoch == epoch and action(learn))


@pytest.mark.parametrize(
    "cb",
    [
        create_epoch_callback(1, lambda learn: learn.model[0].requires_grad_(True)),
        create_epoch_callback(1, lambda learn: learn.model[3].weight.requires_grad_(False)),
        create_epoch_callback(1, lambda learn: setattr(learn.model[1], "p", 0.6)),
        create_epoch_callback(1, lambda learn: learn.opt.param_groups[0].update(lr=0.5)),
        create_callback(
            "before_epoch", lambda learn: learn.epoch and setattr(learn, "loss_func", nn.functional.l1_loss)
        ),
        create_callback("after_batch", lambda learn: set_seed(0)),
    ],
    ids=["unfreeze", "freeze", "dropout", "learning rate", "loss at each epoch", "seed"],
)
def test_stateless_change_persists_across_resume(cb):
    expected = create_learner("uninterrupted", cb)
    expected.fit(5)
    interrupt_fit("resumed", cb)
    actual = create_learner("resumed", cb)
    actual.fit(5, resume=True)
    assert_same_weights(actual.model, expected.model)


@pytest.mark.parametrize(
    "action, name",
    [
        (lambda learn: setattr(learn, "loss_func", nn.functional.l1_loss), "loss_func"),
        (lambda learn: setattr(learn.dls, "train", create_batches((2, 2))), "dls.train"),
    ],
)
def test_resume_rejects_unrestored_attribute_replacement(action, name):
    interrupt_fit("run", create_epoch_callback(1, action))
    learn = create_learner("run", create_epoch_callback(1, action))
    with pytest.raises(ValueError, match=f"had replaced learn.{name}"):
        learn.fit(5, resume=True)
    assert learn.last_checkpoint == learn.state.resumed_from


class WeightedCB(Callback):
    def __init__(self, weight):
        self.weight = weight

    def resume_settings(self):
        return {"weight": self.weight}


DECLARED_CALLBACKS = {
    "step": create_callback("get_loss", lambda learn: setattr(learn, "loss", learn.preds.abs().mean())),
    "settings": WeightedCB(1),
    "transform": BatchTransformCB(lambda batch: (2 * batch[0], batch[1])),
}
OBSERVED_CALLBACKS = {
    "loss": create_callback("after_loss", lambda learn: setattr(learn, "loss", 2 * learn.loss)),
    "loss in place": create_callback("after_loss", lambda learn: learn.loss.add_(1)),
    "batch": create_callback("before_batch", lambda learn: setattr(learn, "batch", (-learn.batch[0], learn.batch[1]))),
    "batch in place": create_callback("before_batch", lambda learn: learn.batch[0].mul_(1)),
    "cancel": create_raising_callback("before_batch", CancelBatchException, lambda learn: learn.iter == 1),
    "weight decay": create_callback(
        "before_epoch", lambda learn: learn.opt.param_groups[0].update(weight_decay=learn.epoch / 9)
    ),
    "weight between batches": create_callback("after_batch", lambda learn: learn.model[3].bias.detach().zero_()),
    "gradient": create_callback("after_backward", lambda learn: learn.model[3].weight.grad.mul_(2)),
    "weight": create_callback("after_step", lambda learn: learn.model[3].weight.detach().clamp_(-0.1, 0.1)),
    "learning rate": create_callback(
        "after_batch", lambda learn: learn.opt.param_groups[0].update(lr=0.1 / learn.cursor.steps)
    ),
}


@pytest.mark.parametrize("kind", [*DECLARED_CALLBACKS, *OBSERVED_CALLBACKS])
def test_resume_rejects_omitted_training_callback(kind):
    cb = (DECLARED_CALLBACKS | OBSERVED_CALLBACKS)[kind]
    interrupt_fit("run", cb)
    with pytest.raises(ValueError, match=f"{type(cb).__name__} affected the saved training"):
        create_learner("run").fit(5, resume=True)
    create_learner("run", cb).fit(4, resume=True)
    with pytest.raises(ValueError, match="affected the saved training"):
        create_learner("run").fit(5, resume=True)


@pytest.mark.parametrize("kind", DECLARED_CALLBACKS)
def test_resume_rejects_added_training_callback(kind):
    interrupt_fit("run")
    with pytest.raises(ValueError, match="would change the saved training"):
        create_learner("run", DECLARED_CALLBACKS[kind]).fit(5, resume=True)


def test_resume_compares_stateless_callback_settings():
    interrupt_fit("run", WeightedCB(1))
    with pytest.raises(ValueError, match="WeightedCB.weight was 1, is now 2"):
        create_learner("run", WeightedCB(2)).fit(5, resume=True)


def test_logging_callback_and_precision_may_change():
    interrupt_fit(
        "run", create_callback("after_loss", lambda learn: learn.loss.item()), MixedPrecision(dtype=torch.float16)
    )
    learn = create_learner("run")
    learn.fit(5, resume=True)
    assert learn.cursor.batches == 15


def test_interrupted_setup_requires_original_arguments(monkeypatch):
    def raise_interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    write_images("photos")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("miniddpm.recipes.inputs.find_data", raise_interrupt)
        train("photos", "run", size=8, steps=1, resume=True)
    for arguments, missing in (({}, "data, size, steps"), ({"data": "photos", "steps": 1}, "lacks size")):
        with pytest.raises(ValueError, match=missing):
            train(out="run", resume=True, **arguments)
    assert train("photos", "run", size=8, steps=1, resume=True).classes == ["roses", "tulips"]
    assert not Path("run/.pending.json").exists()


def test_orphaned_cache_is_not_replaced_by_bundled_data():
    Training(write_images("photos"), "run", size=8)
    with pytest.raises(ValueError, match="lacks data, size"):
        train(out="run", resume=True, steps=1)
    Path("run/.pending.json").unlink()  # release 0.5 did not write this file
    with pytest.raises(ValueError, match="Give that data again"):
        train(out="run", resume=True, steps=1)


def test_run_without_checkpoint_requires_original_callbacks():
    with pytest.raises(TimeoutError):
        train(
            create_image_set(),
            "run",
            steps=2,
            cbs=[WeightedCB(1), create_raising_callback("before_batch", TimeoutError)],
            **TINY_OPTIONS,
        )
    with pytest.raises(ValueError, match="started with WeightedCB"):
        train(create_image_set(), "run", resume=True)
    train(create_image_set(), "run", resume=True, cbs=WeightedCB(1))
    assert train(create_image_set(), "run", resume=True).classes == ["cat", "dog"]
