"""Each rule and option against the oracle, on every device."""

import inspect
import math

import numpy as np
import pytest

import fastslope as fs
from fastslope import ops
from tests import optimizer_oracle as oracle
from tests.optimizer_oracle import BFLOAT16, HALVES, Lion, assert_close, assert_same_state

CASES = [
    (fs.SGD, {}),
    (fs.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    (fs.AdaGrad, {}),
    (fs.RMSProp, {"rho": 0.9, "bias_correction": True}),
    (fs.Adam, {"betas": (0.8, 0.99), "eps": 1e-3, "weight_decay": 0.1}),
    (fs.AdamW, {"weight_decay": 0.1, "clip_norm": 2.0}),
    (Lion, {"weight_decay": 0.1}),
]
KINDS = [fs.SGD, fs.AdaGrad, fs.RMSProp, fs.Adam]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("kind", "options"), CASES)
def test_matches_the_equations(device, rng, kind, options, dtype):
    start, *grads = rng.normal(size=(61, 37)).astype(dtype)
    weights = device.put(start)
    optimizer = kind(weights, lr=0.01, **options)
    for grad in grads:
        given = device.put(grad)
        assert optimizer.step(given, grad_scale=0.5) is True
    assert np.array_equal(device.get(given), grads[-1])
    expected = oracle.iterates(kind, start, grads, 0.01, grad_scale=0.5, **options)
    assert_close(device.get(weights), expected[-1], dtype)
    assert optimizer.steps == 60


@pytest.mark.parametrize("sizes", [range(1, 70), [0, 1, 70_001, 3, 0, 8192, 9_000], [5] * 600])
def test_a_list_steps_like_one_array_and_stays_inside_its_arrays(device, rng, sizes):
    """The arrays lie at every alignment, with one untouched element between neighbours."""
    starts = np.cumsum([1, *(size + 1 for size in sizes)])
    inside = np.ones(starts[-1], bool)
    inside[starts - 1] = False
    start, *grads = rng.normal(size=(3, len(inside))).astype(np.float32)

    def cut(flat):
        return [flat[at : at + size] for at, size in zip(starts.tolist(), sizes, strict=False)]

    flat, options = device.put(start), {"lr": 0.1, "weight_decay": 0.1, "clip_norm": 1.0}
    optimizer = fs.AdamW(cut(flat), average=fs.EMA(0.5), **options)
    for grad in grads:
        given = device.put(grad)
        optimizer.step(cut(given), zero_grad=True)
        assert np.array_equal(device.get(given), np.where(inside, 0, grad))
    expected = oracle.iterates(fs.AdamW, start[inside], [g[inside] for g in grads], **options)
    assert_close(device.get(flat)[inside], expected[-1], np.float32)
    assert np.array_equal(device.get(flat)[~inside], start[~inside])
    averaged = np.concatenate([device.get(array) for array in optimizer.average.value])
    assert_close(averaged, oracle.average(expected, 0.5), np.float32)
    assert optimizer.grad_norm == pytest.approx(np.linalg.norm(grads[-1][inside].astype(float)))


def test_a_dict_is_matched_by_key_and_may_mix_dtypes(device):
    weights = {"b": device.put([1, 1], np.float64), "a": device.put(1, np.float32)}
    optimizer = fs.SGD(weights, lr=1.0, clip_norm=6.5)
    optimizer.step({"a": device.put(12, np.float32), "b": device.put([3, 4], np.float64)})
    assert optimizer.grad_norm == 13
    assert device.get(weights["a"]) == pytest.approx(-5)
    assert device.get(weights["b"]) == pytest.approx([-0.5, -1])
    assert list(optimizer.weights) == ["b", "a"]


def test_an_array_without_a_gradient_is_left_alone_but_averaged(device, rng):
    start, *grads = rng.normal(size=(7, 5))
    weights = [device.put(start), device.put(start)]
    optimizer = fs.AdamW(weights, lr=0.1, weight_decay=0.1, average=fs.EMA(0.5))
    for step, grad in enumerate(grads):
        optimizer.step([device.put(grad), device.put(grad) if step % 2 else None])
    expected = oracle.iterates(fs.AdamW, start, grads[1::2], 0.1, 0.1)
    assert_close(device.get(weights[1]), expected[-1], np.float64)
    seen = [start, *np.repeat(expected, 2, axis=0)][:6]
    assert_close(device.get(optimizer.average.value[1]), oracle.average(seen, 0.5), np.float64)


@pytest.mark.parametrize(
    ("dtype", "size"), [(np.float32, 3e38), (np.float64, 1e200), (np.float64, 1.7e308)]
)
def test_the_norm_of_a_huge_gradient_does_not_overflow(device, dtype, size):
    weights = device.put(np.zeros(10_000), dtype)
    optimizer = fs.SGD(weights, lr=1.0, clip_norm=1.0, skip_nonfinite=True)
    assert optimizer.step(device.put(np.full(10_000, size), dtype))
    assert_close(device.get(weights), -0.01, dtype)
    assert optimizer.grad_norm == pytest.approx(size * 100)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_skipped_step_changes_nothing_but_zeroes_the_gradient(device, bad, dtype):
    weights = [device.put(np.ones(40), dtype), device.put(np.ones(3), dtype)]
    optimizer = fs.AdamW(weights, skip_nonfinite=True, average=fs.EMA(0.9))
    assert optimizer.step([device.put(np.ones(n), dtype) for n in (40, 3)], zero_grad=True)
    before = optimizer.state_dict()
    grads = [device.put(np.ones(40), dtype), device.put([1, bad, 1], dtype)]
    assert not optimizer.step(grads, zero_grad=True)
    assert_same_state(optimizer, before)
    assert (optimizer.steps, optimizer.skipped_steps, optimizer.average.updates) == (1, 1, 1)
    assert optimizer.step(grads, zero_grad=True)
    assert optimizer.grad_norm == 0


@pytest.mark.parametrize(("scale", "calls"), [(1.0, 1), (1e200, 2), (math.nan, 1)])
def test_a_shard_is_clipped_by_the_norm_of_all(device, scale, calls):
    """The other rank has the same gradient as this one."""
    weights, sent = device.put([0.0, 0.0]), []

    def all_reduce(value):
        sent.append(value)
        return 2 * value

    optimizer = fs.SGD(weights, 1.0, clip_norm=1.0, skip_nonfinite=True, all_reduce=all_reduce)
    stepped = optimizer.step(device.put([3 * scale, 4 * scale]))
    assert [type(value) for value in sent] == [float] * calls
    assert bool(stepped) == math.isfinite(scale)
    expected = np.array([-0.6, -0.8]) / math.sqrt(2) * bool(stepped)
    assert device.get(weights) == pytest.approx(expected)


def test_another_rank_can_cause_a_skip(device):
    optimizer = fs.SGD(device.put([0.0]), skip_nonfinite=True, all_reduce=lambda _: math.inf)
    assert not optimizer.step(device.put([1.0]))


def test_the_rate_is_a_number_or_an_array_that_is_followed(device):
    weights, grad, rate = device.put([0.0]), device.put([1.0]), device.put([1.0])
    optimizer = fs.SGD(weights, lr=rate)
    optimizer.step(grad)
    rate[...] = 10.0
    optimizer.step(grad)
    assert type(optimizer.lr) is float and optimizer.lr == 10
    optimizer.lr = 100
    optimizer.step(grad)
    assert (device.get(weights), device.get(rate), optimizer.lr) == (-111, 10, 100)


def test_options_change_between_steps(device):
    weights, grad = device.put([0.0]), device.put([1.0])
    optimizer = fs.SGD(weights, lr=1.0)
    optimizer.step(grad)
    optimizer.momentum = 0.5
    optimizer.step(grad)
    optimizer.configure(momentum=0.25)
    optimizer.step(grad)
    assert device.get(weights) == -3.25
    with pytest.raises(ValueError, match="nesterov needs"):
        optimizer.configure(momentum=0, nesterov=True)
    assert repr(optimizer) == "SGD(lr=1.0, momentum=0.25)"


def test_svrg_matches_its_equation(device, rng):
    start, full, grad, anchor_grad = rng.normal(size=(4, 9))
    weights = device.put(start)
    optimizer = fs.SVRG(weights, lr=0.1, weight_decay=0.5, clip_norm=1.0)
    given = device.put(grad), device.put(anchor_grad)
    with pytest.raises(RuntimeError, match="no anchor"):
        optimizer.step(*given)
    optimizer.anchor(device.put(full))
    optimizer.step(*given, grad_scale=2.0, zero_grad=True)
    combined = 2 * (grad - anchor_grad) + full
    expected = oracle.iterates(fs.SGD, start, [combined], 0.1, weight_decay=0.5, clip_norm=1.0)
    assert_close(device.get(weights), expected[-1], np.float64)
    assert np.array_equal(device.get(optimizer.anchor_weights), start)
    assert not any(device.get(array).any() for array in given)


@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_precision_value_survives_a_step_of_zero(device, dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    wide = every.astype(np.float32)
    tiny = np.abs(wide) < np.finfo(np.float32).tiny  # a GPU flushes these
    weights, copies = device.put(every), device.put(np.zeros(2**16, np.float32))
    fs.SGD(copies, lr=1.0).step(weights)
    fs.SGD(weights, lr=1.0).step(device.put(np.zeros_like(every)))
    np.testing.assert_array_equal(device.get(weights).astype(np.float32)[~tiny], wide[~tiny])
    np.testing.assert_array_equal(-device.get(copies)[~tiny], wide[~tiny])


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("start", [1.0, -300.0, 2.0**-20])
def test_updates_far_below_the_last_bit_add_up(device, dtype, start):
    weights = device.put(np.full(2000, start), dtype)
    optimizer, grad = fs.SGD(weights, lr=1e-4), device.put(np.full(2000, start), np.float32)
    for _ in range(200):
        optimizer.step(grad)
    assert 1 - device.get(weights).astype(float).mean() / start == pytest.approx(0.02, rel=0.03)


@pytest.mark.parametrize("dtype", HALVES)
def test_nan_and_infinity_survive_rounding(device, dtype):
    weights = device.put(np.zeros(300), dtype)
    grad = np.uint32([0x7FFFFFFF, 0xFFFFFFFF, 0x7F800000] * 100).view(np.float32)
    fs.SGD(weights, lr=1.0).step(device.put(grad))
    np.testing.assert_array_equal(device.get(weights).astype(np.float32), -grad)


def test_float16_does_not_round_up_to_infinity(device):
    weights = device.put(np.full(1000, 65504), np.float16)
    fs.SGD(weights, lr=1.0).step(device.put(np.full(1000, -15), np.float32))
    assert (device.get(weights) == 65504).all()


def test_rounding_follows_the_seed(device):
    def run(seed):
        weights = device.put(np.ones(100), BFLOAT16)
        optimizer = fs.SGD(weights, lr=1e-3, seed=seed)
        for _ in range(10):
            optimizer.step(device.put(np.ones(100), BFLOAT16))
        return device.get(weights)

    assert np.array_equal(run(1), run(1)) and not np.array_equal(run(1), run(2))


def test_bfloat16_moments_do_not_stall(device):
    optimizer = fs.Adam(device.put(np.zeros(500), np.float32), state_dtype="bfloat16")
    grad = device.put(np.ones(500), np.float32)
    for _ in range(1000):
        optimizer.step(grad)
    (mean_square,) = optimizer.state_dict()["moments"]["mean_square"]
    assert mean_square.mean() == pytest.approx(1 - 0.999**1000, rel=0.01)


@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
def test_moments_never_turn_subnormal(device, state_dtype):
    weights = device.put(np.ones(8), np.float32)
    optimizer = fs.Adam(weights, betas=(0.9, 0.95), state_dtype=state_dtype)
    optimizer.step(device.put(np.ones(8), np.float32))
    zeros = device.put(np.zeros(8), np.float32)
    for step in range(3000):
        optimizer.step(zeros)
        if step % 50 == 0:
            sizes = np.abs(list(optimizer.state_dict()["moments"].values()))
            assert ((sizes == 0) | (sizes >= np.finfo(np.float32).tiny)).all()
    assert not sizes.any()


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("kind", KINDS)
def test_zero_gradients_in_half_precision_change_nothing(device, rng, kind, dtype):
    start = rng.normal(size=50).astype(dtype)
    weights = device.put(start)
    optimizer = kind(weights)
    for _ in range(5):
        optimizer.step(device.put(np.zeros(50), dtype))
    assert np.array_equal(device.get(weights), start)


@pytest.mark.parametrize(("dtype", "steps"), [(np.float32, 2**24), (BFLOAT16, 256)])
def test_the_count_goes_on(device, dtype, steps):
    optimizer = fs.Adam(device.put([1], dtype))
    state = optimizer.state_dict()
    state["counts"][:] = steps
    optimizer.load_state_dict(state)
    optimizer.step(device.put([1], dtype))
    assert optimizer.state_dict()["counts"].tolist() == [[steps + 1, steps + 1]]


def test_the_second_moment_is_exact(device):
    optimizer = fs.Adam(device.put([0], np.float32))
    optimizer.step(device.put([1], np.float32))
    assert optimizer.state_dict()["moments"]["mean_square"][0] == pytest.approx(0.001, rel=1e-6)


def test_decay_comes_before_the_update(device):
    weights = device.put([1.0])
    fs.AdamW(weights, lr=0.1, weight_decay=0.5).step(device.put([1.0]))
    assert device.get(weights) == pytest.approx(0.85)


@pytest.mark.slow
def test_indices_have_64_bits(device):
    if device.kind == "emulated":
        pytest.skip("too large to emulate")
    weights, grad = (device.xp.zeros(2**31 + 5, np.uint16) for _ in range(2))
    grad[-1] = 0x3F80  # 1.0
    fs.SGD(weights.view(BFLOAT16), lr=1.0).step(grad.view(BFLOAT16))
    assert device.get(weights[-6:].view(BFLOAT16)).tolist() == [0, 0, 0, 0, 0, -1]


def test_rules_of_one_name_never_share_code(device):
    def result(factor, power):
        class Mine(fs.Optimizer):
            def rule(w, g, *, lr=1.0):
                return w - lr * factor * g**power

        weights = device.put([0.0])
        Mine(weights).step(device.put([3.0]))
        return device.get(weights)[0]

    assert [result(1, 1), result(2, 1), result(2, 2), result(1, 0.5)] == [-3, -6, -18, -(3**0.5)]


def test_a_rule_may_use_any_names_and_every_primitive(device):
    class Odd(fs.Optimizer):
        def rule(w, g, i, start, *, t, lr=1.0, sqrt=2.0, limit=None):
            step = ops.fma(g, sqrt, (g > 0) * t) + ops.where(~(g > 0) | (t > 5), -abs(g), 0)
            return w - lr * ops.minimum(step, limit or math.inf) + start, i + 1, i

    weights = device.put([0, 0], np.float32)
    optimizer = Odd(weights)
    for _ in range(3):
        optimizer.step(device.put([1, -1], np.float32))
    assert device.get(weights).tolist() == [-11, 10]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda w, g: w, "must be like"),
        (lambda w, g, *, lr=1.0, beta: w, "must be like"),
        (lambda w, g, *, lr=1.0, step=1.0: w, "option named 'step'"),
        (lambda w, g, m, *, lr=1.0: w, "must return w, m"),
        (lambda w, g, *, lr=1.0: w if g > 0 else g, "branches on a value"),
        (lambda w, g, *, lr=1.0: math.sqrt(g), "fastslope.ops"),
        (lambda w, g, *, lr=1.0: None, "NoneType"),
    ],
)
def test_a_faulty_rule_is_explained(rule, message):
    with pytest.raises(TypeError, match=message):
        type("Faulty", (fs.Optimizer,), {"rule": rule})(np.zeros(1))


def test_help_shows_the_defaults():
    parameters = inspect.signature(fs.AdamW).parameters
    assert [parameters[name].default for name in ("lr", "weight_decay")] == [1e-3, 0.01]


def test_only_moments_in_use_take_memory():
    assert fs.SGD(np.zeros(1)).state_dict()["moments"] == {}
    assert list(fs.Adam(np.zeros(1)).state_dict()["moments"]) == ["mean", "mean_square"]
