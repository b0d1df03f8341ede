"""Real architectures on real data, small enough for a step to take well under a millisecond."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import fastslope as fs
from bench.quality import data, layers
from bench.quality.layers import Weights, cross_entropy, dense, norm, perceptron

jax.config.update("jax_cpu_enable_async_dispatch", False)
LETTERS = len(data.ALPHABET)
BERT = "google/bert_uncased_L-2_H-128_A-2"


class Network:
    """`loss(weights, *columns)` over rows of data. With no `batch`, each step sees all of them."""

    def __init__(self, loss, training, held_out, batch=None, pretrained=None):
        self._loss, self._training, self._held_out, self._batch = loss, training, held_out, batch
        self._pretrained = pretrained or {}
        self.named = ravel_pytree(self._made(0))[1]
        self._gradient = jax.jit(jax.value_and_grad(self._flat_loss))
        self._evaluate = jax.jit(self._flat_loss)

    def _flat_loss(self, flat, *columns):
        return self._loss(Weights(self.named(flat)), *columns)

    def _made(self, seed):
        weights = Weights(dict(self._pretrained), np.random.default_rng([seed, 0]))
        jax.eval_shape(functools.partial(self._loss, weights), *self._held_out)
        return weights.arrays

    def initial_weights(self, seed):
        return np.array(ravel_pytree(self._made(seed))[0])

    def batches(self, weights, seed):
        """Endless (loss, gradient) pairs, at the weights as they then are."""
        rng, count = np.random.default_rng([seed, 1]), len(self._training[0])
        batch = self._batch or count
        while True:
            for rows in rng.permutation(count)[: count // batch * batch].reshape(-1, batch):
                loss, grad = self._gradient(weights, *(column[rows] for column in self._training))
                yield float(loss), np.asarray(grad)

    def full_loss(self, weights):
        """On the held-out rows."""
        loss = float(self._evaluate(weights, *self._held_out))
        return loss if np.isfinite(loss) else np.inf

    def trained(self, lr, steps):
        """Named weights to fine-tune."""
        optimizer = fs.AdamW(self.initial_weights(0), lr=lr)
        for step, (_, grad) in zip(range(steps), self.batches(optimizer.weights, 0), strict=False):
            optimizer.lr = lr * min((step + 1) / 200, 1 - step / steps)
            optimizer.step(grad)
        return self.named(optimizer.weights)


def embedded(w, letters, width, deviation):
    table = w("letters", (LETTERS, width), deviation)
    return jax.nn.one_hot(letters, LETTERS) @ table + w("places", (16, width), deviation)


def pre_norm_loss(w, text):
    x = embedded(w, text[:, :-1], 32, 0.3)
    for block in ("a", "b"):
        x = layers.pre_norm_block(w, block, x)
    return cross_entropy(dense(w, "head", norm(w, "last", x), LETTERS), text[:, 1:])


def transformer():
    return Network(pre_norm_loss, *data.split(data.passages(data.prose())), batch=6)


def tuned_transformer():
    """From prose to Python's manual."""
    weights = transformer().trained(0.01, 6000)
    return Network(pre_norm_loss, *data.split(data.passages(data.manual())), 6, weights)


def recurrent():
    def loss(w, text):
        states = layers.gru(w, jax.nn.one_hot(text.T[:-1], LETTERS), 40)
        return cross_entropy(dense(w, "head", states, LETTERS), text.T[1:])

    return Network(loss, *data.split(data.passages(data.manual())), batch=8)


def convolutional():
    """With batch normalisation."""

    def loss(w, pictures, labels):
        x = pictures[..., None]
        for name, shape in (("a", (12, 4, 2)), ("b", (24, 2, 2)), ("c", (32, 2, 1))):
            x = jax.nn.relu(
                norm(w, f"{name}.norm", layers.convolution(w, name, x, *shape), (0, 1, 2))
            )
        return cross_entropy(dense(w, "head", x.mean((1, 2)), 10), labels)

    return Network(loss, *data.split(*data.fashion()), batch=24)


def classifier_loss(w, pictures, labels):
    return cross_entropy(perceptron(w, "mlp", pictures.reshape(-1, 196), (64, 64, 10)), labels)


def classifier():
    return Network(classifier_loss, *data.split(*data.fashion()), batch=32)


def autoencoder():
    """Six layers with ReLU units and no normalisation."""

    def loss(w, pictures):
        x = pictures.reshape(-1, 196)
        return ((perceptron(w, "mlp", x, (48, 32, 12, 32, 48, 196)) - x) ** 2).sum(-1).mean()

    return Network(loss, *data.split(data.fashion()[0]), batch=32)


def derivatives(function, points, direction):
    """The value, and the first two derivatives along one axis."""
    along = jnp.zeros_like(points).at[:, direction].set(1)
    (value, first), (_, second) = jax.jvp(
        lambda at: jax.jvp(function, (at,), (along,)), (points,), (along,)
    )
    return value, first, second


def burgers():
    """A physics-informed network for Burgers' equation, with no batch noise."""

    def loss(w, points):
        def u(at):
            x, t = at.T
            free = perceptron(w, "mlp", at, (16, 16, 16, 1), jnp.tanh)[:, 0]
            return t * (1 - x**2) * free - jnp.sin(jnp.pi * x)

        value, u_x, u_xx = derivatives(u, points, 0)
        return ((derivatives(u, points, 1)[1] + value * u_x - 0.1 * u_xx) ** 2).mean()

    def grid(across, along):
        axes = np.linspace(-1, 1, across), np.linspace(0, 1, along)
        return (np.stack(np.meshgrid(*axes), -1).reshape(-1, 2).astype(np.float32),)

    return Network(loss, grid(24, 10), grid(61, 31))


def bert():
    """A public pretrained BERT learns the subject of a fortune from eleven tokens."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import BertWordPieceTokenizer

    saved = load_file(hf_hub_download(BERT, "model.safetensors"))
    saved = {name.removeprefix("bert."): array for name, array in saved.items()}
    tokenizer = BertWordPieceTokenizer(hf_hub_download(BERT, "vocab.txt"))
    rows, labels = [], []
    for label, subject in enumerate(("computers", "songs-poems", "politics", "science", "law")):
        tokens = tokenizer.encode(" ".join(data.fortunes(subject).replace("%", "").split())).ids
        rows += [[tokens[0], *tokens[i : i + 11]] for i in range(1, len(tokens) - 11, 11)]
        labels += [label] * (len(rows) - len(labels))
    # The embeddings are frozen, as they are nine tenths of the weights.
    words, places, kinds = (
        saved[f"embeddings.{name}_embeddings.weight"] for name in ("word", "position", "token_type")
    )
    parts = ("encoder", "pooler", "embeddings.LayerNorm")
    weights = {name: array for name, array in saved.items() if name.startswith(parts)}

    def loss(w, x, labels):
        x = norm(w, "embeddings.LayerNorm", x)
        for index in range(2):
            x = layers.post_norm_block(w, f"encoder.layer.{index}", x, 512, causal=False)
        pooled = jnp.tanh(dense(w, "pooler.dense", x[:, 0], 128))
        return cross_entropy(dense(w, "head", pooled, 5, gain=0.2), labels)

    inputs = words[np.array(rows)] + places[:12] + kinds[0]
    training, held_out = data.split(inputs, np.array(labels, np.int32))
    return Network(loss, training, [column[:1024] for column in held_out], 16, weights)


def post_norm_transformer():
    def loss(w, text):
        x = embedded(w, text[:, :-1], 24, 1.0)
        for block in ("a", "b"):
            x = layers.post_norm_block(w, block, x, 64, causal=True)
        return cross_entropy(dense(w, "head", x, LETTERS), text[:, 1:])

    return Network(loss, *data.split(data.passages(data.manual())), batch=8)


def row_reader():
    """An LSTM reads a picture row by row."""

    def loss(w, pictures, labels):
        state = layers.lstm(w, pictures.swapaxes(0, 1), 24)
        return cross_entropy(dense(w, "head", state, 10), labels)

    return Network(loss, *data.split(*data.fashion()), batch=16)


def residual():
    """Convolutions with skip connections, normalised over each picture."""

    def loss(w, pictures, labels):
        x = layers.convolution(w, "stem", pictures[..., None], 16, 5, 3)
        for name in ("a", "b"):
            inner = jax.nn.relu(norm(w, f"{name}.norm", x, (1, 2, 3)))
            x += layers.convolution(
                w, name, jnp.pad(inner, [(0, 0), (1, 0), (1, 0), (0, 0)]), 16, 2, 1
            )
        return cross_entropy(dense(w, "head", jax.nn.relu(x).reshape(len(x), -1), 10), labels)

    return Network(loss, *data.split(*data.fashion()), batch=16)


def tuned_classifier():
    """From pictures to the same ones with noise, and their classes in another order."""
    pictures, labels = data.fashion()
    noisy = pictures + np.random.default_rng(0).normal(0, 0.2, pictures.shape).astype(np.float32)
    weights = classifier().trained(0.003, 6000)
    return Network(classifier_loss, *data.split(noisy, (labels + 1) % 10), 32, weights)


DEVELOPMENT = (
    transformer,
    tuned_transformer,
    recurrent,
    convolutional,
    classifier,
    autoencoder,
    burgers,
    bert,
)
# The search was designed without these. Only its threshold WIDEST_SHARE has seen them.
HELD_ASIDE = (post_norm_transformer, row_reader, residual, tuned_classifier)
