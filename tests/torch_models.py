import io

import pytest

torch = pytest.importorskip("torch")
torch.set_num_threads(1)  # the networks are tiny, and another worker has the other core


def network(dtype=torch.float32):
    torch.manual_seed(0)
    nn = torch.nn
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1)).to(dtype)


def groups(model):
    return [{"params": model[:2].parameters()}, {"params": model[3].parameters(), "lr": 0.005}]


def loss_on(model, batch):
    x = torch.randn(16, 4, generator=torch.Generator().manual_seed(batch))
    x = x.to(next(model.parameters()).dtype)
    return (model(x) - x[:, :1].sin()).square().mean()


def train(model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad(set_to_none=True)
        loss = loss_on(model, batch)
        loss.backward()
        optimizer.step()
    return loss


def rates(optimizer):
    return [float(group["lr"]) for group in optimizer.param_groups]


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)
