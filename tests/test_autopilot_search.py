"""The search for a rate. The last test shows that each of its rules is needed."""

import math

import numpy as np
import pytest

from fastslope._control.autopilot import settings
from tests.autopilot_runs import Network, Trainer, chosen, kinds


def searched(curve, lr=1.0, *, noise=0.01, steps=5000, seed=0, climbing=None):
    """The loss depends on the rate alone: `curve` gives it at powers of ten.

    A climb sees `climbing` instead, if that is given.
    """
    trainer, rng = Trainer(lr, restarts=20, steps=steps), np.random.default_rng(seed)
    while trainer.pilot.phase == "search":
        points = climbing if climbing and trainer.pilot.events else curve
        level = np.interp(math.log10(trainer.optimizer.lr), list(points), list(points.values()))
        trainer.run([level + noise * rng.normal()])
    return trainer


VALLEY = {-2: 3, 0: 2, 1: 3, 2: 30}


@pytest.mark.parametrize("steps", [500, 5000, None])
def test_any_starting_rate_leads_to_much_the_same_one(steps):
    pilots = [Network(lr, steps=steps).finish().pilot for lr in np.logspace(-3, 4, 9)]
    assert all(0.15 < chosen(pilot).lr < 2 for pilot in pilots)
    assert all(chosen(pilot).step < (225 if steps == 500 else 1000) for pilot in pilots)


def test_the_choice_is_further_under_the_bottom_in_a_short_run():
    short, long = (chosen(searched(VALLEY, steps=steps).pilot).lr for steps in (500, 50_000))
    assert 0.3 < short < 0.55 and 0.7 < long < 0.9


def test_the_climb_ends_soon_after_the_bottom_and_its_training_is_kept():
    trainer = searched(VALLEY)
    climb = trainer.rates[trainer.pilot.events[0].step :]
    assert climb == sorted(climb) and max(climb) < 3
    assert 0.5 < climb[trainer.age - 1] < 1.2 < max(climb)
    assert trainer.optimizer.lr == pytest.approx(chosen(trainer.pilot).lr, rel=1e-2)


@pytest.mark.parametrize("restarts", [1, 2, 3, 4])
def test_restarts_limits_the_search(restarts):
    trainer = Trainer(restarts=restarts, steps=5000)
    while trainer.pilot.phase == "search":
        trainer.run([2.0**trainer.age])
    assert kinds(trainer.pilot) == ["rollback"] * restarts


def test_a_rate_that_changes_nothing_is_left_as_given():
    assert chosen(Trainer(0.3, restarts=20).run([1.0] * 999).pilot).lr == 0.3


def test_a_climb_that_never_turns_leaves_over_half_of_the_budget():
    pilot = searched(VALLEY, steps=500, climbing={-9: 9, 99: -99}).pilot
    assert chosen(pilot).step < 250 and chosen(pilot).lr > 3


@pytest.mark.parametrize("noise", ["normal", "lognormal", "binomial"])
def test_noise_seldom_ends_a_sweep(noise):
    draw = getattr(np.random.default_rng(0), noise)
    sweeps = draw(*(4, 0.3) * (noise == "binomial"), size=(300, 24)).astype(float)
    assert sum(bool(Trainer(restarts=20).run(losses).pilot.events) for losses in sweeps) <= 2


def test_a_small_bump_in_a_smooth_fall_is_no_turn():
    bumpy = {-3: 3, -1: 2, -0.6: 2.02, -0.4: 2.02, 0: 1, 1: 9}
    assert chosen(searched(bumpy, noise=0).pilot).lr > 0.3


def test_a_loss_with_no_noise_is_followed_down_a_gentle_slope():
    gentle = {-3: 3, -1.5: 2.005, 0: 2, 0.1: 99}
    assert chosen(searched(gentle, noise=0).pilot).lr > 0.35


def test_wild_losses_at_the_end_of_a_sweep_do_not_blur_its_bottom():
    flat = np.random.default_rng(0).normal(40, 2, 20)
    trainer = Trainer(restarts=20).run([*flat, 30, 22, 16, 18, 340, 20, 17, 25, 900, 900])
    bottom = trainer.rates[22]
    assert bottom / 300 < trainer.pilot.events[0].lr < bottom / 10


def test_a_loss_that_levels_off_gets_the_rate_at_which_it_did():
    assert 0.3 < chosen(searched({-2: 3, 0: 2}, 30.0).pilot).lr < 1.5


@pytest.mark.parametrize("lr", [0.001, 3.0, 300.0])
def test_rates_that_all_kill_the_network_are_passed_by(lr):
    assert chosen(Network(lr, steps=500, cliff=1e4, lethal=1, dead=2.8).finish().pilot).lr < 1


def test_a_climb_that_began_too_high_begins_again():
    pilot = searched({x + 2: loss for x, loss in VALLEY.items()}, climbing=VALLEY).pilot
    assert 0.4 < chosen(pilot).lr < 1


def test_a_rate_that_is_millions_of_times_too_high_is_left_behind():
    assert 0.15 < chosen(Network(1e8, steps=5000).finish().pilot).lr < 2


HARDLY_FALLING = {-3: 2, 0: 1.995, 1: 2.2, 2: 9}


def test_a_loss_that_hardly_falls_gets_a_rate_near_the_harmful_ones():
    pilots = [searched(HARDLY_FALLING, noise=0.05, seed=seed).pilot for seed in range(9)]
    assert np.median([chosen(pilot).lr for pilot in pilots]) > 0.1


def test_such_a_loss_cannot_vouch_for_weights_from_far_above_the_choice():
    for seed in range(9):
        trainer = searched(HARDLY_FALLING, noise=0.05, steps=500, seed=seed)
        kept = trainer.rates[trainer.pilot.events[-2].step :][: trainer.age]
        assert max(kept, default=0) < 2.5 * chosen(trainer.pilot).lr


def test_a_bad_batch_does_not_end_the_climb():
    trainer = Trainer(restarts=20, steps=5000)
    while trainer.pilot.phase == "search":
        level = np.interp(math.log10(trainer.optimizer.lr), list(VALLEY), list(VALLEY.values()))
        trainer.run([math.nan if len(trainer.rates) % 50 == 10 else level])
    assert 0.4 < chosen(trainer.pilot).lr < 1


def climbing(**changes):
    return "CLIMB", settings.CLIMB._replace(**changes)


RULES = {
    "turn": (
        *climbing(turn=99),
        test_the_climb_ends_soon_after_the_bottom_and_its_training_is_kept,
    ),
    "too high": (*climbing(earliest=0), test_a_climb_that_began_too_high_begins_again),
    "margin": ("MARGIN", 0, test_the_choice_is_further_under_the_bottom_in_a_short_run),
    "share": ("SEARCH_SHARE", 1, test_a_climb_that_never_turns_leaves_over_half_of_the_budget),
    "few losses": ("FEW_LOSSES", 0, lambda: test_noise_seldom_ends_a_sweep("binomial")),
    "tie": ("TIE_SHARE", 0, test_a_small_bump_in_a_smooth_fall_is_no_turn),
    "widest tie": ("WIDEST_TIE", 1e99, test_a_loss_with_no_noise_is_followed_down_a_gentle_slope),
    "widest share": (
        "WIDEST_SHARE",
        1e99,
        test_wild_losses_at_the_end_of_a_sweep_do_not_blur_its_bottom,
    ),
    "settled": ("SETTLED_RUNGS", 99, test_a_loss_that_levels_off_gets_the_rate_at_which_it_did),
    "valley": ("VALLEY_RUNGS", 99, test_a_loss_that_levels_off_gets_the_rate_at_which_it_did),
    "preference": (
        "PREFERENCE",
        0,
        test_a_loss_that_hardly_falls_gets_a_rate_near_the_harmful_ones,
    ),
    "leeway": ("LEEWAY", 1e9, test_such_a_loss_cannot_vouch_for_weights_from_far_above_the_choice),
    "bad batch": ("BAD_IN_A_ROW", 0, test_a_bad_batch_does_not_end_the_climb),
}


@pytest.mark.parametrize("rule", RULES)
def test_each_rule_is_needed(rule, monkeypatch):
    *change, scenario = RULES[rule]
    scenario()
    monkeypatch.setattr(settings, *change)
    with pytest.raises(AssertionError):
        scenario()
