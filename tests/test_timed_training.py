"""Training for a given time, on a mock clock."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import (
    TINY_OPTIONS,
    assert_same_weights,
    create_callback,
    create_dls,
    create_image_set,
    create_mlp,
    create_sigint_callback,
    run_cli,
    write_images,
)

from miniddpm.all import *
from miniddpm.callbacks import timing

pytestmark = pytest.mark.usefixtures("narrow_networks")


@pytest.fixture
def clock(monkeypatch):
    "A mock clock that advances only through the callback that `clock.create_step_timer` returns."
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def create_step_timer(seconds):
        return create_callback(
            "after_loss",
            lambda learn: setattr(clock, "now", clock.now + learn.training * seconds(learn.cursor.batches)),
        )

    clock.create_step_timer = create_step_timer
    return clock


@pytest.mark.parametrize(
    "step_seconds", [lambda n: 0.1, lambda n: 2.0, lambda n: 50 if n == 1 else 0.2, lambda n: 0.05 + n / 900]
)
def test_timed_schedule_ends_on_time_with_decayed_lr_at_any_step_duration(clock, step_seconds):
    learning_rates = []
    recorder = create_callback("after_backward", lambda learn: learning_rates.append(learn.opt.param_groups[0]["lr"]))
    learn = Learner(
        create_mlp(),
        create_dls(),
        lr=0.01,
        cbs=[TimedSchedCB(trapezoid, 1), clock.create_step_timer(step_seconds), recorder],
    )
    learn.fit(10**9)
    assert abs(clock.now - step_seconds(1) - 60) <= step_seconds(len(learning_rates))
    assert max(learning_rates) > 0.009 and learning_rates[-1] < 0.0006 and learn.total_batches == len(learning_rates)


def test_timed_run_resumes_with_remaining_time(clock, capsys):
    with pytest.raises(KeyboardInterrupt):
        train(
            create_image_set(),
            "run",
            minutes=1,
            cbs=[clock.create_step_timer(lambda n: 1), create_sigint_callback(20)],
            **TINY_OPTIONS,
        )
    clock.now = 5000
    with pytest.raises(ValueError, match="minutes was 1, is now 2"):
        train(create_image_set(), "run", minutes=2, resume=True)
    job = Training(create_image_set(), "run", resume=True, cbs=clock.create_step_timer(lambda n: 0.5))
    job.fit()
    assert (clock.now, job.learn.cursor.steps) == (5041.5, 103) and "for 60 seconds" in capsys.readouterr().out
    Path("run/model.safetensors").unlink()
    assert_same_weights(train(create_image_set(), "run", resume=True).model, job.run.model)


def test_minutes_on_the_command_line():
    write_images("photos")
    run_cli("train photos --out run --minutes 0.01 --size 8")
    assert load_run("run").metadata.recipe["minutes"] == 0.01
    for flags, message in (
        ("--minutes 1 --steps 4", "not both"),
        ("--minutes 0", "above 0"),
        ("--minutes nan", "above 0"),
    ):
        with pytest.raises(SystemExit, match=message):
            run_cli(f"train photos --out other {flags}")


def test_training_logs_precision_and_estimated_duration(clock, capsys):
    train(
        create_image_set(),
        "run",
        steps=50,
        cbs=clock.create_step_timer(lambda n: 100 if n == 1 else 10),
        **TINY_OPTIONS,
    )
    output = capsys.readouterr().out
    assert "in float32." in output and output.count("This will take about 8 minutes.") == 1
