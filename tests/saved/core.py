"""A run makes its objects, advances them, and observes them as plain data."""

import math

import numpy as np

import fastslope as fs
from fastslope import ops


def loss_at(step):
    return (step * 7919 % 101) / 101


def weights():
    return np.linspace(-1, 1, 7, dtype=np.float32)


def array_at(step):
    return weights() * np.float32(step % 5 - 1)


def described(event):
    return [event.kind, event.step, event.lr, event.trend.n, event.trend.slope]


class Streams:
    def make(self):
        noted = fs.RunningTrend()
        noted.label = "the user's"
        return {
            "total": noted,
            "totals": fs.RunningTrend(series=2),
            "window": fs.RunningTrend(50),
            "trimmed": fs.RunningTrend(20, quantile_discard=0.1, series=2),
            "history": fs.RunningTrend(quantile_discard=0.2),
            "quantile": fs.RunningQuantile(0.3),
            "median": fs.RunningQuantile(0.5, 9),
        }

    def advance(self, objects, step):
        loss = math.nan if step == 290 else loss_at(step)
        for stream in objects.values():
            stream.push(loss if stream.series is None else [loss, -step])

    def observe(self, objects):
        def read(stream):
            if isinstance(stream, fs.RunningQuantile):
                return stream.value
            trend = stream.trend()
            return [trend.n, trend.nonfinite, trend.slope, trend.intercept, trend.sigma]

        return {"label": objects["total"].label} | {n: read(s) for n, s in objects.items()}


class Control:
    def make(self):
        scheduler = fs.PlateauScheduler(0.1, patience=90, warmup=5, min_lr=1e-9)
        return {
            "scheduler": scheduler,
            "follower": fs.SGD(weights(), scheduler.rate),
            "warming": fs.PlateauScheduler(
                1, patience=20, warmup=330, mode="max", all_reduce=float
            ),
            "detector": fs.DivergenceDetector(),
            "plain": fs.DivergenceDetector(window=30, probability=0.99),
        }

    def advance(self, objects, step):
        objects["follower"].step(array_at(step))
        return [
            [described(e) for n in ("scheduler", "warming") if (e := objects[n].step(1.0))],
            [objects[n].step(loss_at(step) + 9 * (step > 295)) for n in ("detector", "plain")],
        ]

    def observe(self, objects):
        rates = [objects[name].lr for name in ("scheduler", "follower", "warming")]
        return [rates, objects["follower"].weights.copy(), objects["warming"].done]


class Lion(fs.Optimizer):
    decoupled = True

    def rule(w, g, m, *, lr=1e-3, beta=0.9):
        return w - lr * ops.sign(m + g), beta * m + (1 - beta) * g


class Optimizers:
    def make(self):
        named = {"b": weights(), "a": np.asfortranarray(np.outer(weights(), weights()))}
        return {
            "adamw": fs.AdamW(named, 0.01, average=fs.EMA(0.9), clip_norm=1.0),
            "sgd": fs.SGD([weights(), weights()], 0.01, momentum=0.9, skip_nonfinite=True),
            "adam": fs.Adam(weights().astype(float), 0.01, amsgrad=True),
            "adagrad": fs.AdaGrad(weights(), 0.01, initial_accumulator_value=0.1),
            "rmsprop": fs.RMSProp(weights(), 0.01, rho=0.9, momentum=0.5),
            "svrg": fs.SVRG(weights(), 0.01),
            "lion": Lion(weights(), beta=0.5, state_dtype="bfloat16", average=fs.SWA(window=3)),
        }

    def advance(self, objects, step):
        for optimizer in objects.values():
            grad = each(lambda w: np.cos(w + step), optimizer.weights)
            if isinstance(optimizer, fs.SVRG):
                if step % 70 == 0:
                    optimizer.anchor(grad)
                optimizer.step(grad, weights())
            else:
                optimizer.step(grad)

    def observe(self, objects):
        return {
            name: [each(np.copy, o.weights), o.steps, o.lr, o.average and o.average.value]
            for name, o in objects.items()
        }


def each(function, arrays):
    if isinstance(arrays, dict):
        return {key: function(array) for key, array in arrays.items()}
    return list(map(function, arrays)) if isinstance(arrays, list) else function(arrays)


class Averages:
    def make(self):
        return {
            "ema": fs.EMA(0.99, bias_correction=False),
            "polyak": fs.Polyak(warmup=3),
            "swa": fs.SWA(every=7, window=3, decay=0.5),
            "unused": fs.EMA(0.5),
        }

    def advance(self, objects, step):
        objects["ema"].update({2: array_at(step), 1: array_at(step + 1)})
        objects["polyak"].update([array_at(step).astype(float)])
        objects["swa"].update(array_at(step))

    def observe(self, objects):
        return {n: [a.updates, a.count, a.count and a.value] for n, a in objects.items()}


class Trainer:
    """Holds a pilot that holds its methods, so that a pickle of it has a cycle."""

    def __init__(self, **options):
        self.lr, self.weights = 0.1, weights()
        self.pilot = fs.Autopilot(self, save=self.save, restore=self.restore, **options)

    def save(self):
        return {"weights": (self.weights, 1)}

    def restore(self, saved):
        self.weights = saved["weights"][0]


class Pilots:
    """Later releases decide differently, so these only go on to show what they have kept."""

    def make(self):
        young = fs.AdamW(weights(), 0.01, average=fs.EMA(0.9))
        dropped, validated = fs.SGD(weights(), 0.01, momentum=0.9), fs.SGD(weights(), 0.01)
        trainer = Trainer()
        return {
            "young's": young,
            "young": fs.Autopilot(young, all_reduce=float),
            "dropped's": dropped,
            "dropped": fs.Autopilot(dropped, patience=100, restarts=0, min_lr=1e-9),
            "validated's": validated,
            "validated": fs.Autopilot(validated, monitor="validation"),
            "trainer": trainer,
            "other": trainer.pilot,
        }

    def advance(self, objects, step):
        objects["trainer"].weights = array_at(step) + step
        for name, pilot in self.pilots(objects).items():
            if name != "other":
                pilot.optimizer.step(weights())
            pilot.step(1.0 if name == "dropped" else 9 * 0.99**step + loss_at(step) / 10)
        if step % 50 == 0:
            objects["validated"].validate(abs(step - 150))

    def pilots(self, objects):
        return {name: item for name, item in objects.items() if isinstance(item, fs.Autopilot)}

    def observe(self, objects):
        return {
            name: [pilot.lr, pilot.done, list(map(described, pilot.events))]
            + [pilot.optimizer.weights.copy()] * (name != "other")
            for name, pilot in self.pilots(objects).items()
        }

    def go_on(self, objects):
        """The weights that a rollback brings back."""
        for pilot in self.pilots(objects).values():
            roll_back(pilot)
        return {name: pilot.optimizer.weights for name, pilot in self.pilots(objects).items()}


def roll_back(pilot):
    events = (pilot.step(math.nan) for _ in range(200))
    assert next(filter(None, events)).kind == "rollback"
