"""Updates against a device-to-device copy of as many bytes, and against torch's fastest mode."""

import numpy as np
import pytest

import fastslope as fs

torch = pytest.importorskip("torch")

# Ours, torch's, and the bytes that a step reads and writes for each float32 weight.
RULES = {
    "SGD": (fs.SGD, torch.optim.SGD, {}, 12),
    "SGD with momentum": (fs.SGD, torch.optim.SGD, {"momentum": 0.9}, 20),
    "AdaGrad": (fs.AdaGrad, torch.optim.Adagrad, {}, 20),
    "RMSProp": (fs.RMSProp, torch.optim.RMSprop, {}, 20),
    "AdamW": (fs.AdamW, torch.optim.AdamW, {}, 28),
}


@pytest.fixture
def problem(cuda):
    """problem(n) gives our weights and gradient, and a torch parameter with the same values."""
    if cuda.kind == "gpu" and not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")

    def make(count):
        torch.manual_seed(0)
        place = "cuda" if cuda.kind == "gpu" else "cpu"
        parameter = torch.randn(count, device=place, requires_grad=True)
        parameter.grad = torch.randn(count, device=place)
        return ours(parameter), ours(parameter.grad), parameter

    def ours(tensor):
        if cuda.kind == "gpu":
            return cuda.xp.from_dlpack(tensor.detach()).copy()
        return cuda.put(tensor.detach().numpy())

    yield make
    torch.cuda.empty_cache()


def fastest(kind, parameter, **options):
    """Not every optimizer has a fused mode on CUDA, in every version of torch."""
    probe = torch.zeros(1, device=parameter.device, requires_grad=True)
    probe.grad = torch.zeros_like(probe)
    try:
        kind([probe], fused=True).step()
    except (TypeError, RuntimeError):
        return "torch foreach", kind([parameter], foreach=True, **options)
    return "torch fused", kind([parameter], fused=True, **options)


def assert_same_step(cuda, ours, theirs, weights, parameter, tolerance=1e-6):
    ours()
    theirs()
    for part in (slice(1000), slice(-1000, None)):
        expected = parameter.detach()[part].cpu().numpy()
        np.testing.assert_allclose(cuda.get(weights[part]), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", RULES)
def test_against_torch(cuda, gpu_race, problem, size, name):
    weights, grad, parameter = problem(size(250_000_000, 3000))
    ours, theirs, options, _ = RULES[name]
    optimizer = ours(weights, lr=1e-3, **options)
    mode, peer = fastest(theirs, parameter, lr=1e-3, **options)
    assert_same_step(cuda, lambda: optimizer.step(grad), peer.step, weights, parameter)
    gpu_race(f"{name}, 2.5e8", lambda: optimizer.step(grad), {mode: peer.step}, target=1)


@pytest.mark.parametrize("name", RULES)
def test_against_a_copy(cuda, gpu_race, copy_of, size, name):
    count, (kind, _, options, traffic) = size(250_000_000, 3000), RULES[name]
    weights, grad = cuda.xp.ones(count, np.float32), cuda.xp.ones(count, np.float32)
    optimizer = kind(weights, lr=1e-3, **options)
    peers = copy_of(traffic * count)
    gpu_race(f"{name} bandwidth, 2.5e8", lambda: optimizer.step(grad), peers, target=0.9)
    assert float(weights[0]) == float(weights[-1]) < 1


@pytest.mark.parametrize(("state_dtype", "target"), [(None, 1.3), ("bfloat16", 1.6)])
def test_a_whole_step(cuda, gpu_race, problem, size, state_dtype, target):
    weights, grad, parameter = problem(size(250_000_000, 3000))
    optimizer = fs.AdamW(weights, clip_norm=1.0, average=fs.EMA(0.999), state_dtype=state_dtype)
    mode, peer = fastest(torch.optim.AdamW, parameter)
    average = parameter.detach().clone()

    def theirs():
        torch.nn.utils.clip_grad_norm_([parameter], 1.0, foreach=True)
        peer.step()
        average.lerp_(parameter.detach(), 0.001)

    assert_same_step(cuda, lambda: optimizer.step(grad), theirs, weights, parameter, 2e-5)
    label = f"clip + AdamW + EMA, {state_dtype or 'float32'} moments, 2.5e8"
    gpu_race(label, lambda: optimizer.step(grad), {mode: theirs}, target=target)


def test_a_small_step(cuda, gpu_race, problem):
    weights, grad, parameter = problem(10_000)
    optimizer, (mode, peer) = fs.AdamW(weights), fastest(torch.optim.AdamW, parameter)
    assert_same_step(cuda, lambda: optimizer.step(grad), peer.step, weights, parameter)
    gpu_race("AdamW, 1e4", lambda: optimizer.step(grad), {mode: peer.step}, target=2, calls=200)


@pytest.mark.parametrize(("tensors", "length", "target"), [(10, 1000, 2), (300, 400_000, 1)])
def test_as_a_torch_optimizer(cuda, gpu_race, problem, size, tensors, length, target):
    import fastslope.torch

    ours, theirs = ([problem(size(length, 3))[2] for _ in range(tensors)] for _ in range(2))
    optimizer, peer = fastslope.torch.AdamW(ours), torch.optim.AdamW(theirs, fused=True)
    optimizer.step()
    peer.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)
    label = f"fastslope.torch.AdamW, {tensors} x {length:,}"
    gpu_race(label, optimizer.step, {"torch fused": peer.step}, target=target, calls=20)
