"""Autopilot over an optax optimizer, started at far too high a rate."""

import jax
import jax.numpy as jnp
import optax

import fastslope as fs

# With inject_hyperparams the rate is data, so changing it compiles nothing.
optimizer = optax.inject_hyperparams(optax.sgd)(learning_rate=0.0, momentum=0.9)
TRUE_WEIGHTS = jnp.linspace(-1, 1, 10)
NOISE = 0.1


@jax.jit
def update(weights, moments, lr, step):
    inputs, noise = jax.random.split(jax.random.key(step))
    x = jax.random.normal(inputs, (64, 10))
    y = x @ TRUE_WEIGHTS + NOISE * jax.random.normal(noise, (64,))
    loss, grad = jax.value_and_grad(lambda w: jnp.mean((x @ w - y) ** 2))(weights)
    moments = optax.tree_utils.tree_set(moments, learning_rate=lr)
    updates, moments = optimizer.update(grad, moments, weights)
    return optax.apply_updates(weights, updates), moments, loss


class Run:
    """Autopilot drives any object that has an `lr`."""

    def __init__(self, lr):
        self.lr, self.weights = lr, jnp.zeros(10)
        self.moments = optimizer.init(self.weights)

    def save(self):
        return self.weights, self.moments

    def restore(self, saved):
        self.weights, self.moments = saved


def train(lr=30.0, steps=1000):
    run = Run(lr)
    pilot = fs.Autopilot(run, steps=steps, save=run.save, restore=run.restore)
    for step in range(steps):
        run.weights, run.moments, loss = update(run.weights, run.moments, run.lr, step)
        if event := pilot.step(float(loss)):
            print(event)
    return run.weights, pilot


if __name__ == "__main__":
    weights, _ = train()
    print(f"largest error of a weight: {abs(weights - TRUE_WEIGHTS).max():.2g}")
