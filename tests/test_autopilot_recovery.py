"""Rollbacks. The last test shows that each rule is needed."""

import math
import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fastslope as fs
from fastslope._control.autopilot import recovery, settings
from fastslope._control.autopilot.failures import Failures
from fastslope._control.autopilot.progress import Progress
from fastslope._control.autopilot.watch import Watch
from tests.autopilot_runs import Classifier, Network, Regression, Trainer, falling, kinds
from tests.losses import NOISES, marked

SCHEDULE = ["drop", "drop", "drop", "stop"]


def test_nan_at_the_first_step_brings_the_initial_weights_back():
    weights = np.arange(5, dtype=np.float32)
    optimizer = fs.SGD(weights, lr=1.0, momentum=0.9)
    pilot = fs.Autopilot(optimizer, restarts=0)
    optimizer.step(np.full(5, np.nan, np.float32))
    event = pilot.step(math.nan)
    assert (event.kind, event.step, event.lr, optimizer.lr) == ("rollback", 1, 0.1, 0.1)
    assert pilot.events == [event]
    np.testing.assert_array_equal(weights, np.arange(5))


@pytest.mark.parametrize("poisoned", [500, 767, 768, 1000])
def test_nan_well_into_a_run_restores_a_whole_snapshot(poisoned):
    run, history = Regression(0.002, restarts=0), []
    for t in range(poisoned):
        assert run.step(t) is None
        history.append(run.fingerprint())
    assert run.step(poisoned, poison=math.nan) is None  # its loss came before the damage
    assert run.step(poisoned + 1).kind == "rollback"
    assert run.fingerprint() == history[run.optimizer.steps - 1]
    assert run.optimizer.steps > poisoned - 322
    assert run.optimizer.lr == 0.001


def test_a_spike_is_left_alone_and_a_lasting_jump_is_not():
    assert Trainer().run([2.0] * 500 + [20.0] + [2.0] * 500).pilot.events == []
    trainer = Trainer().run([2.0] * 500 + [6.0] * 12)
    assert kinds(trainer.pilot) == ["rollback"]
    assert 0 < trainer.age < 500


def test_ranks_roll_back_together():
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


def test_healthy_real_runs_are_never_rolled_back(logs, curves):
    for name, losses in marked(logs, curves, "never").items():
        assert "rollback" not in kinds(Trainer().run(losses).pilot), name


@pytest.mark.parametrize("noise", NOISES)
def test_flat_noise_is_annealed_and_never_rolled_back(rng, noise):
    for _ in range(5):
        assert kinds(Trainer().run(NOISES[noise](rng.normal(size=20_000))).pilot) == SCHEDULE


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("moves_at", [1, 500])
def test_the_last_bit_of_a_converged_loss_is_no_rise(dtype, moves_at):
    losses = np.full(9000, 0.3, dtype)
    losses[moves_at:] = np.nextafter(losses[0], dtype(1))
    assert kinds(Trainer().run(losses).pilot) == SCHEDULE


def test_a_rise_that_returns_after_each_rollback_ends_in_a_stop():
    trainer = Trainer().run(falling(7000) + ([2.0] * 3 + [9.0] * 12) * 20)
    assert kinds(trainer.pilot) == ["rollback"] * 5 + ["stop"]
    assert 6700 < trainer.age < 7000


@pytest.mark.parametrize("trouble", [[math.nan], [9.0] * 12])
def test_trouble_at_any_step_of_a_young_run_loses_little(trouble):
    for healthy in range(490, 560, 3):
        trainer = Trainer().run(falling(healthy) + trouble)
        assert kinds(trainer.pilot) == ["rollback"]
        assert healthy - 322 < trainer.age <= healthy


def test_under_validation_either_loss_can_cause_a_rollback():
    trainer = Trainer(monitor="validation").run(falling(100))
    trainer.pilot.validate(1.0)
    assert trainer.run([2.0, 2.0, math.nan]).age == 100
    assert trainer.run([2.0]).pilot.validate(math.nan).kind == "rollback"
    assert trainer.age == 100


def test_the_plain_rule_can_be_chosen():
    rising = np.linspace(1, 2, 60)
    assert Trainer().run(rising).pilot.events == []
    plain = Trainer(detector=fs.DivergenceDetector(probability=0.99, window=50)).run(rising)
    assert [event.step for event in plain.pilot.events] == [50]


@pytest.mark.parametrize("healthy", [0, 1000])
@pytest.mark.parametrize("restarts", [0, 20])
def test_a_loss_that_is_always_nan_ends_in_a_stop_with_the_best_weights(healthy, restarts):
    trainer = Trainer(restarts=restarts).run(falling(healthy) + [math.nan] * 30)
    reason = trainer.pilot.events[-1].reason
    assert trainer.pilot.done and "the loss is nan" in reason
    assert ("nothing was learnt" in reason) == (trainer.age == 0) == (healthy == 0)
    assert trainer.optimizer.lr > 1e-15


def test_failures_compound_only_if_they_come_close_together():
    losses, rise = falling(9000), [9.0] * 12
    pilot = (
        Trainer().run(losses[:3000] + rise + losses[3000:3050] + rise + losses[3050:] + rise).pilot
    )
    assert [event.lr for event in pilot.events] == [1 / 2, 1 / 8, 1 / 16]


@pytest.mark.parametrize("skip_nonfinite", [False, True])
@pytest.mark.parametrize("steps", [None, 2000])
@pytest.mark.parametrize("bad", ["row", "random"])
def test_bad_batches_that_keep_coming_cost_little(rng, bad, steps, skip_nonfinite):
    def spoil(_, rows):
        return math.nan if (7 in rows if bad == "row" else rng.random() < 0.01) else 1.0

    run = Classifier(skip_nonfinite=skip_nonfinite, steps=steps)
    assert run.finish(spoil) < 1.02 * Classifier(steps=2000).finish()
    assert run.optimizer.steps > 0.75 * run.pilot.events[-1].step
    assert max(event.lr for event in run.pilot.events[-20:]) > 1e-6


def test_a_cut_that_did_not_end_the_nans_is_given_back():
    losses = np.array(falling(2000))
    losses[299::300] = math.nan
    assert [event.lr for event in Trainer().run(losses).pilot.events] == [0.5] + [1.0] * 5


def test_the_higher_level_of_earlier_weights_is_no_new_failure():
    losses = [2.0] * 850 + [1.0] * 170
    trainer = Trainer().run([*losses, math.nan])
    assert kinds(trainer.run(losses[trainer.age :]).pilot) == ["rollback"]


def test_a_cut_is_given_back_if_good_weights_are_just_as_bad():
    trainer = Trainer().run(falling(500) + [9.0] * 30)
    assert (kinds(trainer.pilot), min(trainer.rates), trainer.rates[-1]) == (["rollback"], 0.5, 1)


def test_the_cut_after_a_lone_nan_does_not_last():
    losses = falling(1000)
    rates = Trainer().run([*losses[:500], math.nan, *losses[500:]]).rates
    assert (rates[500], rates[501], rates[-1]) == (1, 0.5, 1)


def test_a_rate_whose_every_update_overflows_is_lowered():
    assert Trainer().run(falling(500) + [math.nan, 2.0] * 6).optimizer.lr <= 0.25


@pytest.mark.parametrize("begin", range(4))
def test_the_step_at_which_training_begins_raises_no_alarm(rng, begin):
    trainer = Trainer(steps=500).run([math.nan] * begin + list(rng.normal(size=500)))
    assert kinds(trainer.pilot) == ["rollback"] * begin + ["drop", "stop"]


@pytest.mark.parametrize("restarts", [0, 20])
def test_a_nan_that_the_optimizer_has_skipped_changes_nothing(restarts):
    run = Classifier(skip_nonfinite=True, steps=1000, restarts=restarts)
    run.finish(lambda step, _: math.nan if step == 51 else 1.0)
    assert not any("nan" in event.reason for event in run.pilot.events)


def test_weights_that_the_last_update_spoilt_are_not_captured(device):
    weights = device.put([0.0])
    pilot = fs.Autopilot(fs.SGD({"w": weights}, lr=1.0), restarts=0)
    for step, loss in enumerate(falling(80), 1):
        weights[...] = device.put([step if step < 80 else math.nan])
        pilot.step(math.nan if step == 70 else loss)
    pilot.step(math.nan)
    assert device.get(weights).tolist() == [76]


@pytest.mark.parametrize("steps", [None, 4000])
def test_labels_that_change_are_accepted_at_a_useful_rate(steps):
    def relabel(step, _):
        if step == 1500:
            run.labels[:180] = (run.labels[:180] + 1) % 5
        return 1.0

    run = Classifier(steps=steps)
    loss, again = run.finish(relabel), Classifier(steps=2000)
    again.labels = run.labels
    assert loss < 1.01 * again.finish()
    later = [event for event in run.pilot.events if event.step >= 1500]
    assert sum(event.kind == "rollback" for event in later) <= 1
    assert not any("first weights" in event.reason or "nothing" in event.reason for event in later)


@pytest.mark.parametrize("shape", ["sudden", "smooth"])
@pytest.mark.parametrize("height", [0.1, 0.3, 3.0])
@pytest.mark.parametrize("length", [200, 500, 1000])
def test_a_bump_in_the_data_costs_one_halving_at_most(shape, height, length):
    along = (np.arange(6000) - 3000) / length
    bump = 1 - along if shape == "sudden" else np.sin(np.pi * along) ** 2
    losses = np.linspace(2.15, 2, 6000) + height * bump * (abs(along - 0.5) <= 0.5)
    trainer = Trainer().run(losses + np.random.default_rng(0).normal(0, 0.03, 6000))
    assert "drop" not in kinds(trainer.pilot)
    assert min(trainer.rates) >= 0.5


def test_a_network_that_dies_after_the_search_is_brought_back():
    network = Network(0.1, steps=3000, lethal=0.3, endurance=600, dead=2.2).finish(noise=0.3)
    assert network.loss() < 1.3


@pytest.mark.parametrize("lr", np.logspace(-3, 1, 9))
def test_a_network_that_dies_quietly_in_the_climb_is_brought_back(lr):
    network = Network(lr, steps=500, lethal=0.2, endurance=12, dead=2.5).finish()
    assert network.loss() < 2.0


@pytest.mark.xfail(strict=True, reason="the search cannot see a death that hardly moves the loss")
def test_a_network_that_dies_at_the_level_it_had_reached_is_brought_back():
    network = Network(0.1, steps=500, lethal=0.2, endurance=12, dead=2.2).finish()
    assert network.loss() < 2.0


def test_a_stop_with_nothing_learnt_says_so(rng):
    losses = np.append(1.81, rng.normal(1.95, 0.05, 299))
    assert "nothing was learnt" in Trainer(steps=300).run(losses).pilot.events[-1].reason


def test_weights_that_the_very_last_update_spoils_are_not_left():
    run = Regression(0.1, steps=1000)
    for t in range(1000):
        run.step(t, poison=math.nan if t == 999 else 1.0)
    assert run.pilot.done and run.excess() < 1.1


def never(*_):
    return False


BUMP = test_a_bump_in_the_data_costs_one_halving_at_most
RULES = {
    "relapse": (
        Progress,
        "has_relapsed",
        never,
        test_a_network_that_dies_after_the_search_is_brought_back,
    ),
    "changed data": (
        settings,
        "PROBATION",
        -1,
        test_a_cut_is_given_back_if_good_weights_are_just_as_bad,
    ),
    "bump": (settings, "CLEAR", math.inf, lambda: BUMP("smooth", 0.1, 1000)),
    "bad batch": (settings, "BAD_IN_A_ROW", 0, test_a_cut_that_did_not_end_the_nans_is_given_back),
    "frequent snapshots": (
        recovery,
        "guard_against_bad_batches",
        never,
        lambda: test_bad_batches_that_keep_coming_cost_little(None, "row", 2000, False),
    ),
    "calm stretch": (
        settings,
        "CALM_STEPS",
        math.inf,
        test_failures_compound_only_if_they_come_close_together,
    ),
    "floor": (
        settings,
        "DEPTH",
        0,
        test_a_rise_that_returns_after_each_rollback_ends_in_a_stop,
    ),
    "earlier level": (
        Watch,
        "allow",
        never,
        test_the_higher_level_of_earlier_weights_is_no_new_failure,
    ),
    "give back": (settings, "RECENT", 10**6, test_the_cut_after_a_lone_nan_does_not_last),
    "every other loss": (
        Failures,
        "add_nonfinite",
        lambda *_: 1,
        test_a_rate_whose_every_update_overflows_is_lowered,
    ),
}


@pytest.mark.parametrize("rule", RULES)
def test_each_rule_is_needed(rule, monkeypatch):
    *change, scenario = RULES[rule]
    scenario()
    monkeypatch.setattr(*change)
    with pytest.raises(AssertionError):
        scenario()
