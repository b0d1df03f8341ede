"""Against torch and optax, and on their arrays."""

import numpy as np
import pytest

import fastslope as fs
from fastslope._fused import exchange
from tests.optimizer_oracle import assert_close

torch = pytest.importorskip("torch")

THEIRS = {
    fs.SGD: torch.optim.SGD,
    fs.AdaGrad: torch.optim.Adagrad,
    fs.RMSProp: torch.optim.RMSprop,
    fs.Adam: torch.optim.Adam,
    fs.AdamW: torch.optim.AdamW,
}
CASES = [
    *((kind, {}) for kind in THEIRS),
    (fs.SGD, {"momentum": 0.9, "dampening": 0.3}),
    (fs.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    (fs.AdaGrad, {"lr_decay": 0.01, "initial_accumulator_value": 2.0, "weight_decay": 0.1}),
    (fs.RMSProp, {"rho": 0.9, "momentum": 0.5, "eps": 1e-3, "weight_decay": 0.1}),
    (fs.RMSProp, {"rho": 0.9, "centered": True, "eps": 1e-3}),
    (fs.Adam, {"betas": (0.5, 0.9), "amsgrad": True, "weight_decay": 0.1}),
    (fs.AdamW, {"lr": 0.01, "weight_decay": 0.1, "clip_norm": 5.5}),
]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("kind", "options"), CASES)
def test_follows_torch(rng, kind, options, dtype):
    """The second tensor has no gradient at some steps, and the rate changes half-way."""

    def tensors():
        return [torch.tensor(rng.normal(size=shape).astype(dtype)) for shape in ((4, 7), (3,))]

    ours = tensors()
    theirs = [tensor.clone() for tensor in ours]
    optimizer, options = kind(ours, **options), dict(options)
    clip_norm = options.pop("clip_norm", None)
    peer = THEIRS[kind](theirs, **{name.replace("rho", "alpha"): v for name, v in options.items()})
    for step in range(300):
        grads = tensors()
        grads[1] = grads[1] if step % 5 > 1 else None
        if step == 150:
            optimizer.lr = peer.param_groups[0]["lr"] = optimizer.lr / 3
        optimizer.step(grads)
        theirs[0].grad, theirs[1].grad = grads
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(theirs, clip_norm)
        peer.step()
    for a, b in zip(ours, theirs, strict=True):
        assert_close(a.numpy(), b.numpy(), dtype)


@pytest.mark.parametrize(
    ("kind", "options", "make"),
    [
        (fs.SGD, {"momentum": 0.9, "nesterov": True}, lambda o: o.sgd(0.01, 0.9, True)),
        (fs.AdaGrad, {"eps": 0.0}, lambda o: o.adagrad(0.01, 0.0, 0.0)),
        (
            fs.RMSProp,
            {"bias_correction": True},
            lambda o: o.rmsprop(0.01, 0.99, eps_in_sqrt=False, bias_correction=True),
        ),
        (fs.AdamW, {}, lambda o: o.adamw(0.01, weight_decay=0.01)),
    ],
)
def test_follows_optax_on_jax_gradients(rng, kind, options, make):
    jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")
    weights = rng.normal(size=20).astype(np.float32)
    theirs, rule = jax.numpy.array(weights.copy()), make(optax)
    optimizer, state, update = (
        kind(weights, 0.01, **options),
        rule.init(theirs),
        jax.jit(rule.update),
    )
    for grad in map(jax.numpy.array, rng.normal(size=(200, 20))):
        optimizer.step(grad)
        change, state = update(grad, state, theirs)
        theirs += change
    assert_close(weights, theirs, np.float32)
    with pytest.raises(ValueError, match="immutable"):
        kind(theirs)


@pytest.mark.parametrize("decay", [None, 0.95])
def test_averages_follow_swa_utils(decay):
    torch.manual_seed(0)
    utils, model = torch.optim.swa_utils, torch.nn.Linear(5, 3)
    theirs = utils.AveragedModel(model, multi_avg_fn=decay and utils.get_ema_multi_avg_fn(decay))
    ours = fs.EMA(decay, bias_correction=False) if decay else fs.SWA()
    for _ in range(300):
        torch.nn.init.normal_(model.weight, 1.0)
        theirs.update_parameters(model)
        ours.update(model.parameters())
    inputs = torch.randn(4, 5)
    with ours.swapped(model.parameters()), torch.no_grad():
        assert_close(model(inputs).numpy(), theirs(inputs).numpy(), np.float32)


@pytest.mark.parametrize("write", ["step", "load", "restore", "swap", "zero"])
def test_autograd_learns_of_every_write(write):
    weight, grad = torch.ones(2, requires_grad=True), torch.ones(2)
    optimizer = fs.SGD(weight, average=fs.Polyak())
    optimizer.step(grad, zero_grad=True)
    snapshot = optimizer._snapshot()
    snapshot.capture()
    loss = (weight * (grad if write == "zero" else weight)).sum()
    {
        "step": lambda: optimizer.step(grad),
        "load": lambda: optimizer.load_state_dict(optimizer.state_dict()),
        "restore": snapshot.restore,
        "swap": optimizer.average.swapped(weight).__enter__,
        "zero": lambda: optimizer.step(grad, zero_grad=True),
    }[write]()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_channels_last(dtype):
    grad = torch.arange(120, dtype=dtype).reshape(2, 3, 4, 5)
    weight = torch.zeros_like(grad, memory_format=torch.channels_last)
    optimizer = fs.SGD(weight, lr=1.0)
    optimizer.step(grad.contiguous(memory_format=torch.channels_last))
    optimizer.step(grad)
    assert torch.equal(weight, -2 * grad)


def test_a_parameter_is_followed_when_its_memory_is_replaced():
    parameter = torch.nn.Parameter(torch.zeros(3))
    optimizer, old = fs.SGD([parameter], lr=1.0), parameter.data
    optimizer.step([torch.ones(3)])
    parameter.data = old.clone()
    optimizer.step([torch.ones(3)])
    parameter.share_memory_()
    optimizer.step([torch.ones(3)])
    assert (parameter.tolist(), old.tolist()) == ([-3] * 3, [-1] * 3)
    parameter.data = parameter.data.double()
    with pytest.raises(TypeError, match="changed from float32 to float64"):
        optimizer.step([torch.ones(3)])


@pytest.mark.parametrize(
    "make",
    [lambda g: g.to_sparse(), lambda g: g.to("meta"), lambda g: g.double(), lambda g: g[:2]],
)
@pytest.mark.parametrize("in_public", [False, True])
def test_an_unsuitable_tensor_is_refused_after_good_ones(make, in_public, monkeypatch):
    if in_public:
        monkeypatch.setattr(torch.Tensor, "__dlpack_c_exchange_api__", None, raising=False)
        monkeypatch.setattr(exchange, "exporter", exchange.exporter.__wrapped__)
    optimizer = fs.SGD(torch.zeros(3))
    optimizer.step(torch.ones(3))
    has_interface = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None) is not None
    assert (optimizer._quick[0]._last_guard.__self__._exchange is not None) == has_interface
    with pytest.raises((TypeError, ValueError), match="grad"):
        optimizer.step(make(torch.ones(3)))
    assert optimizer.steps == 1


def test_a_tensor_whose_storage_was_freed_is_refused():
    optimizer, grad = fs.SGD(torch.zeros(1000)), torch.ones(1000)
    optimizer.step(torch.ones(1000))
    for size in (0, 40):
        grad.untyped_storage().resize_(size)
        with pytest.raises(ValueError, match="storage"):
            optimizer.step(grad)


def test_a_storage_can_be_freed_and_filled_again():
    weight, grad = torch.zeros(3), torch.ones(3)
    optimizer = fs.SGD(weight, lr=1.0, average=fs.Polyak())
    optimizer.step(grad)
    for tensor in (weight, grad):
        tensor.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage"):
        optimizer.step(torch.ones(3))
    for tensor in (weight, grad):
        tensor.untyped_storage().resize_(12)
        tensor.fill_(2)
    optimizer.step(grad)
    assert weight.tolist() == [0] * 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_rate_that_is_a_tensor_is_followed_when_it_moves(dtype):
    weights, rate = np.zeros(1), torch.ones((), dtype=dtype)
    optimizer = fs.SGD(weights, rate)
    optimizer.step(np.ones(1))
    rate.share_memory_().fill_(10)
    optimizer.step(np.ones(1))
    assert (weights, optimizer.lr) == (-11, 10)


def test_moments_averages_and_snapshots_follow_a_new_order_in_memory():
    grad, runs = torch.arange(24.0).reshape(1, 2, 3, 4), []
    for form in (torch.channels_last, torch.contiguous_format):
        weight = torch.nn.Parameter(torch.zeros_like(grad))
        optimizer = fs.SGD([weight], 1.0, momentum=0.5, average=fs.EMA(0.9))
        optimizer.step([grad])
        (snapshot := optimizer._snapshot()).capture()
        weight.data = weight.data.contiguous(memory_format=form)
        optimizer.step([grad])
        runs.append([optimizer.state_dict()])
        snapshot.restore()
        runs[-1].append(optimizer.state_dict())
    np.testing.assert_equal(*runs)
