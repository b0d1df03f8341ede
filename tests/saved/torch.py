"""The runs of `fastslope.torch`."""

import torch

import fastslope.torch as ft
from tests.saved.core import described, loss_at, roll_back


def network():
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    for parameter in model.parameters():
        parameter.data = torch.linspace(-1, 1, parameter.numel()).view(parameter.shape)
    return model


def groups(model):
    return [{"params": model[0].parameters()}, {"params": model[1].parameters(), "lr": 0.002}]


def train(model, optimizer, step):
    for parameter in model.parameters():
        parameter.grad = (parameter.detach() + step).cos()
    model[1].running_mean += 1
    optimizer.step()


def values(model):
    return [tensor.numpy().copy() for tensor in model.state_dict().values()]


class Optimizers:
    def make(self):
        makers = {
            "sgd": lambda params: ft.SGD(params, 0.01, momentum=0.9),
            "adagrad": lambda params: ft.AdaGrad(params, 0.01),
            "rmsprop": lambda params: ft.RMSProp(params, 0.01, rho=0.9, bias_correction=True),
            "adam": lambda params: ft.Adam(params, 0.01, weight_decay=0.1, amsgrad=True),
            "adamw": lambda params: ft.AdamW(params, 0.01, clip_norm=1.0, all_reduce=float),
        }
        models = {f"{name}'s": network() for name in makers}
        return models | {name: make(groups(models[f"{name}'s"])) for name, make in makers.items()}

    def advance(self, objects, step):
        for name in filter(lambda name: f"{name}'s" in objects, objects):
            train(objects[f"{name}'s"], objects[name], step)

    def observe(self, objects):
        return {name: values(model) for name, model in objects.items() if name.endswith("'s")}


class Scheduler:
    def make(self):
        model = network()
        optimizer = torch.optim.SGD(groups(model), 0.01)
        warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=20)
        plateau = ft.PlateauScheduler(
            optimizer, factor=0.5, patience=70, min_lr=[1e-6, 1e-4], schedulers=warm_up
        )
        return {"model": model, "optimizer": optimizer, "warm_up": warm_up, "plateau": plateau}

    def advance(self, objects, step):
        train(objects["model"], objects["optimizer"], step)
        objects["warm_up"].step()
        event = objects["plateau"].step(1.0)
        return event and [event.kind, event.step]

    def observe(self, objects):
        return [objects["plateau"].get_last_lr(), objects["plateau"].last_epoch]


class Pilots:
    def make(self):
        objects = {}
        for name, kind in {"ours": ft.AdamW, "theirs": torch.optim.Adam}.items():
            model = network()
            optimizer = kind(groups(model), 0.01)
            pilot = ft.Autopilot(model, optimizer, patience=100, restarts=0, min_lr=1e-9)
            objects |= {f"{name} model": model, f"{name} optimizer": optimizer, name: pilot}
        return objects

    def advance(self, objects, step):
        for name in ("ours", "theirs"):
            train(objects[f"{name} model"], objects[f"{name} optimizer"], step)
            objects[name].step(1.0 if name == "ours" else 9 * 0.99**step + loss_at(step) / 10)

    def observe(self, objects):
        return {
            name: [
                objects[name].lr,
                [float(group["lr"]) for group in objects[f"{name} optimizer"].param_groups],
                list(map(described, objects[name].events)),
            ]
            for name in ("ours", "theirs")
        }

    def go_on(self, objects):
        for name in ("ours", "theirs"):
            roll_back(objects[name])
        states = [objects[f"{name} optimizer"].state.values() for name in ("ours", "theirs")]
        moments = [[state["exp_avg"].numpy() for state in each] for each in states]
        return [values(objects["ours model"]), values(objects["theirs model"]), moments]
