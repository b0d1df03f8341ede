"""A small dense network whose gradient takes microseconds."""

import numba
import numpy as np


@numba.njit(cache=True, error_model="numpy", fastmath={"contract", "reassoc"})
def loss_and_grad(weights, grad, sizes, tanh, softmax, decay, inputs, targets, rows):
    """The mean loss of `rows` plus an L2 penalty. Its gradient is written into `grad`."""
    depth = len(sizes) - 1
    layers = [inputs[rows]]
    end = 0
    for layer in range(depth):
        fan_in, fan_out = sizes[layer], sizes[layer + 1]
        start, end = end, end + (fan_in + 1) * fan_out
        matrix = weights[start:end].reshape(fan_in + 1, fan_out)  # the last row is the bias
        out = layers[-1] @ matrix[:fan_in]
        for i in range(len(rows)):
            for j in range(fan_out):
                out[i, j] += matrix[fan_in, j]
        if layer < depth - 1:
            out = np.tanh(out) if tanh else np.maximum(out, np.float32(0))
        layers.append(out)

    delta = layers[-1]
    loss = 0.0
    for i, row in enumerate(rows):
        out, target = delta[i], targets[row]
        if softmax:
            top, total = out.max(), np.float32(0)
            for j in range(len(out)):
                loss += target[j] * (top - out[j])
                out[j] = np.exp(max(out[j] - top, np.float32(-30)))  # subnormals are slow
                total += out[j]
            loss += np.log(total)
            for j in range(len(out)):
                out[j] = (out[j] / total - target[j]) / np.float32(len(rows))
        else:
            squares = np.float32(0)
            for j in range(len(out)):
                error = out[j] - target[j]
                squares += error * error
                out[j] = error / np.float32(len(rows) * len(out))
            loss += squares / (2 * len(out))

    for layer in range(depth - 1, -1, -1):
        fan_in, fan_out = sizes[layer], sizes[layer + 1]
        start = end - (fan_in + 1) * fan_out
        matrix = grad[start:end].reshape(fan_in + 1, fan_out)
        below = layers[layer]
        np.dot(below.T, delta, matrix[:fan_in])
        matrix[fan_in] = 0
        for i in range(len(rows)):
            for j in range(fan_out):
                matrix[fan_in, j] += delta[i, j]
        if layer:
            delta = delta @ weights[start : end - fan_out].reshape(fan_in, fan_out).T
            for i in range(len(rows)):
                for j in range(fan_in):
                    value = below[i, j]
                    delta[i, j] *= np.float32(1) - value * value if tanh else np.float32(value > 0)
        end = start

    squares = np.float32(0)
    for i in range(len(weights)):
        if abs(weights[i]) < np.float32(1e-12):  # a dead unit's weights would decay to subnormals
            weights[i] = 0
        squares += weights[i] * weights[i]
        grad[i] += np.float32(decay) * weights[i]
    return loss / len(rows) + decay * squares / 2
