"""The schedule and the interface."""

import copy
import logging
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastslope as fs
from tests.autopilot_runs import Classifier, Network, Regression, Trainer, chosen, falling, kinds
from tests.cuda.plugin import activity

SCHEDULE = ["drop", "drop", "drop", "stop"]


@pytest.mark.parametrize("lr", [1e-5, 0.01, 100.0])
@pytest.mark.parametrize("steps", [3000, None])
def test_a_real_run_reaches_the_optimum_from_any_rate(lr, steps):
    run = Regression(lr, steps=steps).finish()
    assert run.excess() < 1.01
    assert "nothing was learnt" not in run.pilot.events[-1].reason


@pytest.mark.parametrize("lr", [1e-6, 2.05, 3e6])
@pytest.mark.parametrize("restarts", [0, 20])
def test_a_loss_with_no_noise_ends(lr, restarts):
    x = np.ones(1)
    optimizer = fs.SGD(x, lr=lr)
    pilot = fs.Autopilot(optimizer, restarts=restarts, min_improvement=0.01 * (not restarts))
    while not pilot.done:
        loss = float(x[0]) * float(x[0]) / 2
        optimizer.step(x.copy())
        pilot.step(loss)
    assert (abs(x[0]) < 1e-50) == (restarts > 0 or lr > 1)


def test_a_fall_that_never_ends_becomes_negligible():
    assert kinds(Trainer(patience=50).run(1 / np.arange(1, 20_000)).pilot) == SCHEDULE


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e6, -1e9), (1, 1e7), (1, -3), (-1, 5)])
@pytest.mark.parametrize("steps", [400, None])
def test_the_scale_offset_and_sign_of_the_loss_change_no_decision(scale, offset, steps):
    plain = Network(500.0, steps=steps).finish().pilot.events
    other = Network(500.0, steps=steps, mode="min" if scale > 0 else "max")
    events = other.finish(scale=scale, offset=offset).pilot.events
    assert [(e.kind, e.step) for e in events] == [(e.kind, e.step) for e in plain]
    assert [e.lr for e in events] == pytest.approx([e.lr for e in plain], rel=1e-3)


def test_no_rate_is_below_min_lr():
    trainer = Trainer(restarts=20, min_lr=0.05, steps=1000).run([math.inf] * 999)
    assert min(trainer.rates) == 0.05
    assert "at its lowest" in trainer.pilot.events[-1].reason


def test_a_trusted_rate_is_ramped_held_and_annealed():
    trainer = Trainer(2.0, steps=2000).run(falling(3000))
    expected = np.interp(np.arange(1, 2001), [0, 100, 1008, 2000], [0, 2, 2, 0.002])
    np.testing.assert_allclose(trainer.rates, expected, atol=0.02)
    assert kinds(trainer.pilot) == ["drop", "stop"]


@pytest.mark.parametrize("steps", [1, 2, 5, 50, 72, 333, 1000])
@pytest.mark.parametrize("poison", [1.0, math.nan])
def test_every_step_counts_against_the_budget(steps, poison):
    run = Regression(0.1, steps=steps)
    for t in range(steps):
        assert not run.pilot.done
        run.step(t, poison if t == steps // 2 - 1 else 1.0)
    assert (run.pilot.done, run.pilot.events[-1].step) == (True, steps)
    assert np.isfinite(run.weights).all()
    assert steps < 5 or 0 < run.optimizer.lr < 0.01


@pytest.mark.parametrize("steps", [None, 1100, 9000])
def test_finish_anneals_over_the_steps_that_are_left(steps):
    trainer = Trainer(steps=steps).run(falling(9000)[:1000])
    assert trainer.pilot.finish(200).kind == "drop"
    rates = trainer.run(falling(9000)[1000:]).rates[999:]
    assert len(rates) == (101 if steps == 1100 else 201)
    assert rates == sorted(rates, reverse=True)
    assert rates[-1] < rates[0] / 100


def test_finish_cuts_a_search_short():
    network = Network(0.01, steps=50_000)
    for _ in range(350):
        network.state = network.state[0] + network.lr, 0
        network.pilot.step(network.loss())
    assert network.pilot.phase == "search"
    assert network.pilot.finish(400).kind == "rollback"
    assert 0.1 < chosen(network.pilot).lr < 3
    assert network.finish().pilot.events[-1].step == 750


def test_finish_leaves_no_weights_that_are_under_suspicion():
    assert Trainer().run(falling(300)).pilot.finish().kind == "stop"
    for trainer in (Trainer().run([*falling(300), 9, 9]), Trainer(restarts=9).run([1] * 9 + [9])):
        age = trainer.age
        assert (trainer.pilot.finish().kind, trainer.pilot.finish()) == ("stop", None)
        assert trainer.age < age - 2


@pytest.mark.parametrize("options", [{"warmup": 500}, {}, {"warmup": 500, "restarts": 0}])
def test_a_warm_up_by_hand_to_too_high_a_rate_converges(rng, options):
    weights, step = np.zeros(10), 0
    optimizer = fs.SGD(weights, lr=30.0, momentum=0.9)
    pilot = fs.Autopilot(optimizer, **options)
    while not pilot.done:
        if (step := step + 1) <= 501:
            optimizer.lr = 30 * step / 501
        error = weights - rng.normal(3.0, 0.5, 10)
        optimizer.step(error)
        pilot.step(error @ error / 2)
    assert np.allclose(weights, 3.0, atol=0.2 if "restarts" in options else 0.1)


def test_a_rate_set_from_outside_is_followed():
    trainer = Trainer(lr=0.0, patience=10, warmup=5)
    trainer.optimizer.lr = 4.0
    events = trainer.run([1.0] * 199).pilot.events
    reached = [trainer.rates[event.step - 1] for event in events]
    assert reached == pytest.approx([4, 0.4, 0.04, 0.004])


@pytest.mark.parametrize("options", [{}, {"steps": 900}, {"restarts": 20, "steps": 900}])
def test_each_event_has_the_rate_of_the_next_step(options):
    trainer = Trainer(**options).run([1.0] * 200 + [math.nan] + [1.0] * 9000)
    *events, _ = trainer.pilot.events
    assert {event.kind for event in events} == {"rollback", "drop"}
    assert [event.lr for event in events] == [trainer.rates[event.step] for event in events]


def test_a_plateau_begins_a_long_descent_and_later_ones_short_descents():
    trainer = Trainer().run([1.0] * 9000)
    assert [event.step for event in trainer.pilot.events] == [2048, 3584, 4608, 5632]
    assert trainer.rates[2048 + 504] == pytest.approx(0.55, abs=0.01)
    assert trainer.pilot.step(math.nan) is None
    assert (kinds(trainer.pilot), trainer.age) == (SCHEDULE, 5632)


def test_fine_tuning_from_the_optimum_does_no_harm():
    run = Classifier(steps=2000)
    best = run.finish()
    run.pilot = fs.Autopilot(run.optimizer, steps=1000)
    assert run.finish() < 1.01 * best


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
@pytest.mark.parametrize("steps", [None, 10_000])
def test_validation_drives_the_schedule_and_picks_the_final_weights(mode, sign, steps):
    trainer = Trainer(monitor="validation", mode=mode, steps=steps)
    training = iter(falling(10_000))
    for epoch in range(1, 100):
        trainer.run(next(training) for _ in range(50))
        trainer.pilot.validate(sign * (epoch - 7.2) ** 2)
    assert (kinds(trainer.pilot), trainer.age) == (SCHEDULE, 7 * 50)
    assert np.diff([event.step for event in trainer.pilot.events]).tolist() == [10 * 50] * 3


@pytest.mark.parametrize("between", [0, 1, 30, 100])
@pytest.mark.parametrize("restarts", [0, 20])
def test_finish_puts_back_the_weights_of_the_best_validation(between, restarts):
    trainer = Trainer(monitor="validation", restarts=restarts)
    for index, loss in enumerate([5, 3, 1, 2, 3]):
        trainer.run([1.0] * between).age = 1000 * index
        trainer.pilot.validate(loss)
    assert (trainer.pilot.finish().kind, trainer.age) == ("stop", 2000)


@pytest.mark.parametrize(("losses", "age"), [([3, 2, 1], 300), ([3, 2, 9], 200), ([1, 2, 9], 100)])
def test_a_validation_at_the_deadline_still_counts(losses, age):
    trainer = Trainer(monitor="validation", steps=300)
    for index, loss in enumerate(losses):
        trainer.run(falling(300)[100 * index :][:100]).pilot.validate(loss)
    assert (trainer.pilot.done, trainer.age) == (True, age)


def test_a_loop_that_only_validates_is_scheduled_from_the_given_rate():
    pilot = Trainer(2.0, restarts=20, monitor="validation").pilot
    assert [e.lr for e in map(pilot.validate, [1.0] * 25) if e] == pytest.approx([0.2, 0.02])


@pytest.mark.parametrize(
    "options", [{}, {"steps": 900}, {"monitor": "validation"}, {"mode": "max"}]
)
def test_collecting_calm_losses_changes_nothing(rng, options):
    losses = rng.normal(size=7000) + np.exp(-np.arange(7000) / 300) * 9
    losses[[700, 2500]], losses[1500:1512], losses[1800:1805] = -math.inf, 99, 99
    collected = Trainer(restarts=20, **options).run(losses)
    one_by_one = Trainer(restarts=20, all_reduce=float, **options).run(losses)
    np.testing.assert_equal(collected.pilot.state_dict(), one_by_one.pilot.state_dict())
    assert collected.rates == one_by_one.rates


@given(
    st.lists(
        st.tuples(st.floats(), st.sampled_from([0, 1e-9, 1]), st.integers(1, 200)), max_size=8
    ),
    st.sampled_from([3, 20, 100]),
    st.sampled_from([None, 300, 1200]),
    st.sampled_from([0, 2, 20]),
)
def test_any_losses_leave_a_loadable_state_and_an_end(stretches, patience, steps, restarts):
    rng = np.random.default_rng(0)
    trainer = Trainer(patience=patience, steps=steps, restarts=restarts)
    for level, noise, count in stretches:
        trainer.run(level + noise * rng.normal(size=count))
        trainer.pilot.load_state_dict(trainer.pilot.state_dict())
    assert trainer.run([1.0] * 30_000).pilot.done
    assert min(trainer.rates) > 1e-16


def test_a_copy_decides_for_itself():
    trainer = Trainer().run([1.0] * 10)
    assert copy.copy(trainer.pilot).step(math.nan).step == 11
    assert (trainer.pilot.events, trainer.age) == ([], 0)
    assert trainer.pilot.step(math.nan).step == 11


def test_the_pilot_can_hold_the_rate_itself():
    pilot = fs.Autopilot(lr=2.0, restarts=0, save=dict, restore=lambda _: None)
    assert pilot.step(math.nan).lr == pilot.lr == 0.2
    with pytest.raises(TypeError, match="either an optimizer or lr"):
        fs.Autopilot(pilot.optimizer, lr=1.0)


def test_a_torch_optimizer_works_with_callbacks():
    torch = pytest.importorskip("torch")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    pilot = fs.Autopilot(
        optimizer, restarts=0, save=optimizer.state_dict, restore=optimizer.load_state_dict
    )
    assert [pilot.step(math.nan).lr for _ in range(2)] == pytest.approx([0.2, 0.02])
    assert optimizer.param_groups[0]["lr"] == pilot.lr


def test_callbacks_are_safe_from_aliasing_and_from_an_old_rate():
    class Other:
        lr = 1.0

    other, live = Other(), {"weights": np.zeros(3), "lr": 1.0}

    def restore(state):
        live.update(state)
        other.lr = state["lr"]

    pilot = fs.Autopilot(other, restarts=0, save=lambda: live, restore=restore)
    for lr in (0.1, 0.01):
        live["weights"] += 1
        pilot.step(math.nan)
        assert (live["weights"].tolist(), other.lr) == ([0, 0, 0], lr)


def test_callbacks_add_to_our_own_snapshots():
    weights, extra = np.zeros(2), {"mean": 0}
    pilot = fs.Autopilot(fs.SGD(weights, lr=1.0), save=extra.copy, restore=extra.update)
    weights[:], extra["mean"] = 5, 5
    pilot.step(math.nan)
    assert (weights.tolist(), extra) == ([0, 0], {"mean": 0})


def test_each_event_is_logged_once(caplog):
    with caplog.at_level(logging.INFO, "fastslope"):
        pilot = Trainer(patience=5).run([math.nan] + [1.0] * 99).pilot
    assert [record.event for record in caplog.records] == pilot.events
    assert kinds(pilot) == ["rollback", *SCHEDULE]


@pytest.mark.parametrize("options", [{"patience": 100}, {"restarts": 20, "steps": 1500}])
def test_device_losses_give_the_hosts_decisions(cuda, rng, options):
    losses = rng.normal(size=1500).astype(np.float32)
    host, device = Trainer(**options).run(losses), Trainer(**options).run(cuda.put(losses))
    assert (device.pilot.events, device.rates) == (host.pilot.events, host.rates)


@pytest.mark.emulated
def test_device_losses_are_read_once_in_32_steps():
    import cupy

    trainer, losses = Trainer(), cupy.asarray(np.array(falling(320)))
    with activity() as between:
        trainer.run(losses[:31])
    with activity() as first:
        trainer.run(losses[31:32])
    with activity() as later:
        trainer.run(losses[32:])
    assert (between["wait"], between["upload"]) == (0, 0)
    assert later["wait"] == 9 * first["wait"] > 0


@pytest.mark.parametrize("bad", [255, 256, 287, 288, 300])
def test_a_late_rollback_goes_to_before_the_bad_loss(cuda, bad):
    trainer = Trainer().run(cuda.put(falling(bad) + [math.nan] * (32 - bad % 32)))
    assert [(event.kind, event.step) for event in trainer.pilot.events] == [("rollback", bad + 1)]
    assert bad - 256 <= trainer.age <= bad


def test_poll_reads_what_is_waiting(cuda):
    trainer = Trainer().run(cuda.put([1.0, math.nan, 1.0]))
    assert trainer.pilot.events == []
    assert [event.step for event in trainer.pilot.poll()] == [2]
    assert trainer.age == 0


@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        ({"patience": 2}, ValueError, "patience"),
        ({"factor": 1}, ValueError, "factor"),
        ({"steps": 0}, ValueError, "steps"),
        ({"steps": 1e4}, TypeError, "steps"),
        ({"restarts": -1}, ValueError, "restarts"),
        ({"min_lr": 2}, ValueError, "min_lr"),
        ({"mode": "up"}, ValueError, "mode"),
        ({"monitor": "accuracy"}, ValueError, "monitor"),
        ({"detector": 0.99}, TypeError, "detector"),
        ({"all_reduce": 2}, TypeError, "all_reduce"),
        ({"save": dict}, TypeError, "restore must be callable"),
        ({"save": lambda: None, "restore": print}, TypeError, "must return the state"),
    ],
)
def test_bad_options_are_named(options, error, match):
    with pytest.raises(error, match=match):
        fs.Autopilot(fs.SGD(np.zeros(1), lr=1.0), **options)


def test_misuse_is_explained():
    trainer = Trainer()
    with pytest.raises(TypeError, match="lr attribute"):
        fs.Autopilot(object())
    with pytest.raises(TypeError, match="needs save= and restore="):
        fs.Autopilot(trainer.optimizer)
    with pytest.raises(ValueError, match="monitor='validation'"):
        trainer.pilot.validate(1.0)
    with pytest.raises(ValueError, match="steps must be at least 0"):
        trainer.pilot.finish(-1)
    with pytest.raises(ValueError, match="loss must be a single number"):
        trainer.pilot.step(np.ones(2))
