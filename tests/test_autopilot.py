import copy
import logging
import math
import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastslope as fs
from tests.cuda.plugin import activity
from tests.flights import Regression, Trainer, kinds
from tests.test_divergence import NOISES, marked

SCHEDULE = ["drop", "drop", "drop", "stop"]


def falling(steps):
    return np.linspace(3, 2, steps).tolist()


def test_r1_nan_at_the_first_step_brings_the_initial_weights_back():
    weights = np.arange(5, dtype=np.float32)
    optimizer = fs.SGD(weights, lr=1.0, momentum=0.9)
    pilot = fs.Autopilot(optimizer)
    optimizer.step(np.full(5, np.nan, np.float32))
    event = pilot.step(math.nan)
    assert (event.kind, event.step, event.lr, optimizer.lr) == ("rollback", 1, 0.1, 0.1)
    assert pilot.events == [event]
    np.testing.assert_array_equal(weights, np.arange(5))


@pytest.mark.parametrize("poisoned", [500, 767, 768, 1000])
def test_r2_nan_well_into_a_run_restores_a_whole_snapshot(poisoned):
    run, history = Regression(0.002, patience=300), []
    for t in range(poisoned):
        assert run.step(t) is None
        history.append(run.fingerprint())
    assert run.step(poisoned, poison=math.nan) is None  # its loss came before the damage
    assert run.step(poisoned + 1).kind == "rollback"
    assert run.fingerprint() == history[run.optimizer.steps - 1]
    assert run.optimizer.steps > poisoned - 290
    assert run.optimizer.lr == 0.001


@pytest.mark.parametrize("lr", [2.05, 3.0, 3e6])
def test_r3_an_unstable_rate_converges_after_a_few_rollbacks(lr):
    x = np.ones(1)
    optimizer = fs.SGD(x, lr=lr)
    pilot = fs.Autopilot(optimizer)
    for _ in range(10_000):
        loss = float(x[0]) * float(x[0]) / 2
        optimizer.step(x.copy())
        pilot.step(loss)
        if pilot.done:
            break
    assert kinds(pilot) == ["rollback"] * math.ceil(math.log10(lr / 2)) + SCHEDULE
    assert abs(x[0]) < 1e-100


@pytest.mark.parametrize("healthy", [0, 1000])
def test_r4_a_loss_that_is_always_nan_ends_in_a_stop_with_the_best_weights(healthy):
    trainer = Trainer().run(falling(healthy) + [math.nan] * 100)
    assert kinds(trainer.pilot) == ["rollback"] * 10 + ["stop"]
    assert "the loss is nan" in trainer.pilot.events[-1].reason
    assert healthy - 290 < trainer.age <= healthy
    cuts = -np.diff(np.log([1.0, *(event.lr for event in trainer.pilot.events[:-1])]))
    np.testing.assert_allclose(np.exp(cuts), ([2, 4, 8] if healthy else [10] * 3) + [10] * 7)


def test_r5_a_spike_is_left_alone_and_a_lasting_jump_is_not():
    assert Trainer().run([2.0] * 500 + [20.0] + [2.0] * 500).pilot.events == []
    trainer = Trainer().run([2.0] * 500 + [6.0] * 12)
    assert kinds(trainer.pilot) == ["rollback"]
    assert 0 < trainer.age < 500


def test_r6_ranks_roll_back_together():
    inboxes = queue.Queue(), queue.Queue()

    def rank(index):
        def all_reduce(value):
            inboxes[1 - index].put(value)
            return value + inboxes[index].get(timeout=60)

        losses = [1.0] * 100 + [math.nan if index else 1.0] + [1.0] * 10
        return Trainer(all_reduce=all_reduce).run(losses).pilot.events

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(rank, range(2))
    assert first == second
    assert [(event.kind, event.step) for event in first] == [("rollback", 101)]


def test_with_a_short_patience_the_schedule_is_the_plateau_schedulers(rng):
    losses = rng.normal(size=5000)
    options = {"patience": 300, "factor": 0.5, "min_lr": 0.1, "warmup": 77, "probability": 0.6}
    ours = Trainer(**options).run(losses).pilot.events
    theirs = fs.PlateauScheduler(1.0, **options).extend(losses)
    assert [(e.kind, e.step, e.lr, e.trend) for e in ours] == [
        (e.kind, e.step, e.lr, e.trend) for e in theirs
    ]
    assert ours[-1].kind == "stop"


@pytest.mark.parametrize("options", [{}, {"patience": 900}, {"monitor": "validation"}])
def test_collecting_calm_losses_changes_nothing(rng, options):
    losses = rng.normal(size=12_000) + np.exp(-np.arange(12_000) / 300) * 9
    losses[[700, 2500]], losses[1500:1512], losses[1800:1805] = -math.inf, 99, 99
    collected = Trainer(**options).run(losses)
    one_by_one = Trainer(all_reduce=lambda value: value, **options).run(losses)
    np.testing.assert_equal(collected.pilot.state_dict(), one_by_one.pilot.state_dict())


def test_the_default_patience_shortens_after_a_drop_unless_the_run_is_long():
    short = Trainer().run([1.0] * 5000).pilot
    assert [event.step for event in short.events] == [2016, 3040, 3296, 3552]
    long = Trainer().run(falling(130_000) + [2.0] * 9000).pilot
    assert np.diff([event.step for event in long.events]).tolist() == [2016, 2016, 544]


def test_healthy_real_runs_are_never_rolled_back(logs, curves):
    for name, losses in marked(logs, curves, "never").items():
        assert "rollback" not in kinds(Trainer().run(losses).pilot), name


@pytest.mark.parametrize("noise", NOISES)
def test_flat_noise_is_annealed_and_never_rolled_back(rng, noise):
    for _ in range(5):
        assert kinds(Trainer().run(NOISES[noise](rng.normal(size=20_000))).pilot) == SCHEDULE


@pytest.mark.parametrize("lr", [0.01, 1.0, 100.0])
def test_a_real_run_reaches_the_optimum_from_any_high_rate(lr):
    run = Regression(lr).finish()
    assert run.excess() < 1.005
    assert ("rollback" in kinds(run.pilot)) == (lr > 0.01)


@pytest.mark.parametrize("lr", [0.001, 0.01])
def test_fine_tuning_is_no_failure(lr):
    run = Regression(lr)
    run.weights[:] = np.linalg.lstsq(run.inputs, run.targets)[0]
    run.pilot = fs.Autopilot(run.optimizer)
    assert kinds(run.finish().pilot) == SCHEDULE
    assert run.excess() < 1.005


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("moves_at", [1, 500])
def test_the_last_bit_of_a_converged_loss_is_no_rise(dtype, moves_at):
    losses = np.full(9000, 0.3, dtype)
    losses[moves_at:] = np.nextafter(losses[0], dtype(1))
    assert kinds(Trainer().run(losses).pilot) == SCHEDULE


def ruins():
    """Losses that end with the step at which each ruin can be seen."""
    noise = np.random.default_rng(0).normal(0, 0.05, 2528)
    t = np.arange(len(noise))
    return {
        "worse than at the start": np.where(t, 30 + 100 * noise, 2.3)[:128],
        "start ever since": np.append([2.3, 14, 60, 130], 6 + 20 * noise[4:32]),
        "hardly fallen": (0.5 + noise + t / 1e5 + 9 * (t == 3))[:2016],
        "lost that ground": (2.3 + noise - np.minimum(t / 20, 1) * np.exp(-t / 100))[:480],
        "threw the loss": (2.3 + noise + np.where(t, 500 * 0.7**t, 0))[:256],
        "crept away": (1 + noise + np.exp(-t / 30) + t / 8000)[:2016],
        "away from its best": (np.minimum(t / 6, 1) + t / 1e5 + noise * (t > 0))[:2016],
        "levelled off early": 1 + noise + 0.5**t + t / 1e5 - 0.1 * (t >= 2016),
    }


@pytest.mark.parametrize("cause", ruins())
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-9, 0), (1e6, -1e9), (-1, 5)])
def test_a_run_ruined_without_a_nan_starts_over(cause, scale, offset):
    trainer = Trainer(mode="min" if scale > 0 else "max").run(ruins()[cause] * scale + offset)
    event = trainer.pilot.events[-1]
    assert (event.kind, event.step, trainer.age) == ("rollback", len(ruins()[cause]), 0)
    assert cause in event.reason
    assert event.lr == pytest.approx(0.1)


def test_a_flat_loss_after_a_bad_start_is_given_one_more_try(rng):
    pilot = Trainer().run([math.nan, *rng.normal(size=20_000)]).pilot
    assert kinds(pilot) == ["rollback", "rollback", *SCHEDULE]


def test_a_young_run_that_rises_after_a_bad_start_starts_over():
    trainer = Trainer().run([math.nan, *falling(1000), *[9.0] * 12])
    assert ([event.lr for event in trainer.pilot.events], trainer.age) == ([0.1, 0.01], 0)


def test_restarts_can_be_forbidden():
    assert kinds(Trainer(restarts=0).run(ruins()["levelled off early"]).pilot) == ["drop"]


def test_a_loss_that_creeps_up_at_any_rate_ends_with_early_weights(rng):
    trainer = Trainer()
    trainer.run(trainer.age / 500 + noise for noise in rng.normal(size=30_000))
    assert kinds(trainer.pilot)[:5] == ["rollback"] * 5
    assert trainer.pilot.done
    assert trainer.age < 2000


@given(
    st.lists(st.tuples(st.floats(), st.sampled_from([0, 1e-9, 1]), st.integers(1, 300))),
    st.sampled_from([3, 20, 100, 400]),
)
def test_any_losses_leave_a_loadable_state_and_a_falling_rate(stretches, patience):
    rng, trainer = np.random.default_rng(0), Trainer(patience=patience)
    for level, noise, steps in stretches:
        trainer.run(level + noise * rng.normal(size=steps))
        trainer.pilot.load_state_dict(trainer.pilot.state_dict())
    assert trainer.run([1.0] * 30_000).pilot.done
    assert 0 < trainer.optimizer.lr == trainer.pilot.events[-1].lr < 1


def test_a_late_creep_goes_back_to_the_best_weights(rng):
    losses = np.append(falling(8000), np.linspace(2, 2.2, 1300)) + rng.normal(0, 0.02, 9300)
    trainer = Trainer()
    for loss in losses:
        if trainer.run([loss]).pilot.events:
            break
    assert kinds(trainer.pilot) == ["rollback"]
    assert 7800 < trainer.age < 8300


def test_a_rise_that_returns_after_each_rollback_ends_in_a_stop():
    trainer = Trainer().run(falling(7000) + ([2.0] * 3 + [9.0] * 12) * 20)
    assert kinds(trainer.pilot) == ["rollback"] * 10 + ["stop"]
    assert 6900 < trainer.age < 7000


def test_a_rise_that_the_good_weights_share_is_accepted():
    trainer = Trainer().run(falling(1000) + [loss + 9 for loss in falling(1000)] + [math.nan])
    assert kinds(trainer.pilot) == ["rollback", "rollback"]
    assert trainer.age > 1500


@pytest.mark.parametrize("trouble", [[math.nan], [9.0] * 12])
def test_trouble_at_any_step_of_a_young_run_loses_little(trouble):
    for healthy in range(490, 560):
        trainer = Trainer().run(falling(healthy) + trouble)
        assert kinds(trainer.pilot) == ["rollback"]
        assert healthy - 290 < trainer.age <= healthy


@pytest.mark.parametrize("trouble", [[math.nan], [9.0] * 12])
def test_a_snapshot_with_no_good_loss_is_given_up_when_it_fails_again(trouble):
    assert Trainer().run(falling(512) + trouble * 2).age == 0
    assert Trainer().run(falling(513) + trouble * 2).age >= 512


def test_recurring_bad_batches_leave_the_schedule_to_finish(rng):
    losses = rng.normal(size=20_000) + 9 * np.exp(-np.arange(20_000) / 100)
    losses[299::300] = math.nan
    trainer = Trainer().run(losses)
    assert trainer.pilot.done
    assert kinds(trainer.pilot).count("drop") == 3
    assert trainer.optimizer.lr == pytest.approx(0.25e-3)
    assert trainer.age > 1500


def test_a_copy_decides_for_itself():
    trainer = Trainer().run([1.0] * 10)
    assert copy.copy(trainer.pilot).step(math.nan).step == 11
    assert (trainer.pilot.events, trainer.age) == ([], 0)
    assert trainer.pilot.step(math.nan).step == 11


def test_the_pilot_can_hold_the_rate_itself():
    pilot = fs.Autopilot(lr=2.0, save=dict, restore=lambda _: None)
    assert pilot.step(math.nan).lr == pilot.lr == 0.2
    with pytest.raises(TypeError, match="either an optimizer or lr"):
        fs.Autopilot(pilot.optimizer, lr=1.0)


def test_a_torch_optimizer_works_with_callbacks():
    torch = pytest.importorskip("torch")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    pilot = fs.Autopilot(optimizer, save=optimizer.state_dict, restore=optimizer.load_state_dict)
    assert [pilot.step(math.nan).lr for _ in range(2)] == pytest.approx([0.2, 0.02])
    assert optimizer.param_groups[0]["lr"] == pilot.lr


def test_weights_that_the_last_update_spoilt_are_not_captured(device):
    weights = device.put([0.0, 0.0])
    pilot = fs.Autopilot(fs.SGD({"w": weights}, lr=1.0))
    for step, loss in enumerate(falling(512), 1):
        weights[...] = device.put([step, step if step < 512 else math.nan])
        pilot.step(loss)
    pilot.step(math.nan)
    assert device.get(weights).tolist() == [256, 256]


def test_failures_far_apart_do_not_compound():
    trainer = Trainer().run([*falling(9000)[:3000], math.nan, *falling(9000)[3000:], math.nan])
    assert [event.lr for event in trainer.pilot.events] == [0.5, 0.25]


def test_no_rollback_goes_below_min_lr():
    pilot = Trainer(min_lr=0.05).run([math.inf] * 9).pilot
    assert [(event.kind, event.lr) for event in pilot.events] == [
        ("rollback", 0.1),
        ("rollback", 0.05),
        ("stop", 0.05),
    ]


def test_a_rate_set_from_outside_is_followed():
    trainer = Trainer(lr=0.0, patience=10, warmup=5)
    trainer.optimizer.lr = 4.0
    assert [e.lr for e in trainer.run([1.0] * 99).pilot.events] == pytest.approx(
        [0.4, 0.04, 0.004, 0.004]
    )


def test_nothing_happens_after_the_stop():
    trainer = Trainer(patience=5).run([1.0] * 20)
    assert trainer.pilot.done
    assert trainer.pilot.step(math.nan) is None
    assert (kinds(trainer.pilot), trainer.age) == (SCHEDULE, 20)


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_validation_drives_the_schedule_and_picks_the_final_weights(mode, sign):
    trainer, training = Trainer(monitor="validation", mode=mode), iter(falling(10_000))
    for epoch in range(1, 100):
        trainer.run(next(training) for _ in range(50))
        trainer.pilot.validate(sign * (epoch - 7.2) ** 2)
    assert kinds(trainer.pilot) == SCHEDULE
    assert trainer.age == 7 * 50
    assert np.diff([event.step for event in trainer.pilot.events]).tolist() == [10 * 50] * 3


def test_under_validation_either_loss_can_cause_a_rollback():
    trainer = Trainer(monitor="validation").run(falling(100))
    trainer.pilot.validate(1.0)
    assert trainer.run([2.0, 2.0, math.nan]).age == 100
    assert trainer.run([2.0]).pilot.validate(math.nan).kind == "rollback"
    assert trainer.age == 100


def test_callbacks_are_safe_from_aliasing_and_from_an_old_rate():
    class Other:
        lr = 1.0

    other, live = Other(), {"weights": np.zeros(3), "lr": 1.0}

    def restore(state):
        live.update(state)
        other.lr = state["lr"]

    pilot = fs.Autopilot(other, save=lambda: live, restore=restore)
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


def test_the_plain_rule_can_be_chosen():
    rising = np.linspace(1, 2, 60)
    assert Trainer().run(rising).pilot.events == []
    plain = Trainer(detector=fs.DivergenceDetector(probability=0.99, window=50)).run(rising)
    assert [event.step for event in plain.pilot.events] == [50]


def test_each_event_is_logged_once(caplog):
    with caplog.at_level(logging.INFO, "fastslope"):
        pilot = Trainer(patience=5).run([math.nan] + [1.0] * 20).pilot
    assert [record.event for record in caplog.records] == pilot.events
    assert kinds(pilot) == ["rollback", *SCHEDULE]


def test_device_losses_give_the_hosts_decisions(cuda, rng):
    losses = rng.normal(size=1500).astype(np.float32)
    host, device = Trainer(patience=100).run(losses), Trainer(patience=100).run(cuda.put(losses))
    assert device.pilot.events == host.pilot.events
    assert kinds(device.pilot) == SCHEDULE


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
    with pytest.raises(ValueError, match="loss must be a single number"):
        trainer.pilot.step(np.ones(2))


def test_a_restart_that_gains_nothing_is_the_last(rng):
    weights = np.zeros(10)
    optimizer = fs.SGD(weights, lr=0.3, momentum=0.5)
    pilot = fs.Autopilot(optimizer)
    while not pilot.done:
        error = weights - rng.normal(3.0, 0.5, 10)
        optimizer.step(error)
        pilot.step(error @ error / 2)
    assert [event.kind for event in pilot.events] == ["drop", "rollback", *SCHEDULE]
    assert np.allclose(weights, 3.0, atol=0.1)
