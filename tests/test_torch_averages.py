"""Averages of torch modules, beside any optimizer and within ours."""

import copy
import pickle

import numpy as np
import pytest

import fastslope as fs
from tests.torch_models import assert_same, loss_on, network, through_a_file, torch, train

ft = pytest.importorskip("fastslope.torch")
swa_utils = torch.optim.swa_utils


def by_decay(model):
    """Not in the module's own order."""
    matrices, others = ([p for p in model.parameters() if (p.ndim > 1) == kind] for kind in (1, 0))
    return [{"params": others, "weight_decay": 0.0}, {"params": matrices}]


def ema():
    return fs.EMA(0.9, bias_correction=False)


def peer(model, **options):
    return swa_utils.AveragedModel(
        model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9), **options
    )


@pytest.mark.parametrize("held", [lambda model: model, lambda model: model.state_dict()])
def test_a_module_is_averaged_with_its_buffers(held):
    model, ours = network(), ema()
    optimizer, theirs = torch.optim.SGD(model.parameters(), 0.1), peer(model, use_buffers=True)
    for batch in range(6):
        train(model, optimizer, [batch])
        ours.update(held(model))
        theirs.update_parameters(model)
        if batch == 3:
            ours, state = fs.EMA(0.5), through_a_file(ours.state_dict())
            ours.load_state_dict(state)
            network().load_state_dict(ours.value)
    before, other = copy.deepcopy(model.state_dict()), network()
    expected = theirs.module.state_dict() | {"1.num_batches_tracked": torch.tensor(6)}
    with pickle.loads(pickle.dumps(ours)).swapped(held(model)):
        torch.testing.assert_close(model.state_dict(), expected)
    assert_same(model.state_dict(), before)
    other.load_state_dict(ours.value)
    torch.testing.assert_close(other.state_dict(), expected)


def test_tied_weights_and_a_mask_are_swapped():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2, False), torch.nn.Linear(2, 2, False))
    model[1].weight, average = model[0].weight, fs.Polyak()
    model.register_buffer("mask", torch.tensor([0, -np.inf]))
    for value in (1, 3):
        torch.nn.init.constant_(model[0].weight, value)
        average.update(model)
    with average.swapped(model):
        assert (model[1].weight == 2).all() and model.mask.tolist() == [0, -np.inf]
    assert (model[1].weight == 3).all()


def test_an_optimizers_average_resumes_and_finds_its_parameters():
    model = network()
    optimizer, theirs = ft.AdamW(by_decay(model), 0.01, average=ema(), clip_norm=1.0), peer(model)
    model[0].bias.requires_grad_(False)
    for batch in range(6):
        train(model, optimizer, [batch])
        theirs.update_parameters(model)
        if batch == 1:
            state = through_a_file(optimizer.state_dict())
            torch.optim.AdamW(by_decay(model)).load_state_dict(state)
            optimizer = ft.AdamW(by_decay(model), average=fs.EMA(0.5))
            optimizer.load_state_dict(state)
        if batch == 3:
            model, optimizer = pickle.loads(pickle.dumps((model, optimizer)))
    for weights in (model, model.parameters(), model.state_dict(), None):
        with optimizer.average.swapped(weights):
            torch.testing.assert_close(list(model.parameters()), list(theirs.parameters()))
    torch.testing.assert_close(optimizer.average.value[-1], theirs.module[3].weight)


def test_a_parameter_that_is_added_has_always_been_as_it_is():
    model = network()
    optimizer, theirs = ft.AdamW(model[:2].parameters(), 0.01, average=ema()), peer(model)
    for batch in range(6):
        if batch == 3:
            optimizer.add_param_group({"params": model[3].parameters()})
        train(model, optimizer, [batch])
        theirs.update_parameters(model)
    torch.testing.assert_close(optimizer.average.value, list(theirs.parameters()))


@pytest.mark.parametrize("kind", [ft.SGD, torch.optim.SGD])
def test_within_a_swap_steps_are_refused_and_a_rollback_holds(kind):
    model, average = network(), ema()
    optimizer, start = kind(model.parameters(), 0.1), copy.deepcopy(model.state_dict())
    pilot = ft.Autopilot(model, optimizer)
    for batch in range(2):
        train(model, optimizer, [batch])
        average.update(model)
    with average.swapped(model):
        loss_on(model, 0).backward()
        with pytest.raises(RuntimeError, match="swapped"):
            optimizer.step()
        train(other := network(), kind(other.parameters()), [0])
        assert any(event and event.kind == "rollback" for event in map(pilot.step, [np.nan] * 50))
    assert_same(model.state_dict(), start)
