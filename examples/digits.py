"""Train a small classifier on scikit-learn's digits. Data and weights stay on the service; each step is one request.

    pip install '.[examples]'
    python examples/digits.py --steps 200

It uses the service at TENSORD_URL, or else the one on this machine. The digits are by E. Alpaydin and C. Kaynak, from
the UCI Machine Learning Repository.
"""

import argparse
from collections.abc import Iterator

from sklearn.datasets import load_digits

import tensord as td

Weights = dict[str, td.Tensor]
TRAIN_SIZE, BATCH_SIZE, LEARNING_RATE = 1500, 100, 0.5


def initial(hidden: int = 32) -> Weights:
    return {
        "w1": td.random.normal((64, hidden), std=64**-0.5, seed=1),
        "b1": td.zeros(hidden),
        "w2": td.random.normal((hidden, 10), std=hidden**-0.5, seed=2),
        "b2": td.zeros(10),
    }


def logits(weights: Weights, images: td.Tensor) -> td.Tensor:
    return td.relu(images @ weights["w1"] + weights["b1"]) @ weights["w2"] + weights["b2"]


def loss(weights: Weights, images: td.Tensor, labels: td.Tensor) -> td.Tensor:
    return -td.take_along_axis(td.log_softmax(logits(weights, images), axis=1), labels[:, None], axis=1).mean()


def train(weights: Weights, images: td.Tensor, labels: td.Tensor, steps: int) -> Iterator[float]:
    """Update `weights` in place, and yield the loss before each step."""
    td.sync(*weights.values(), images, labels)  # so that the first step is like the others, and xla compiles once
    for step in range(steps):
        start = step * BATCH_SIZE % TRAIN_SIZE
        batch = slice(start, start + BATCH_SIZE)
        value, gradients = td.value_and_grad(loss)(weights, images[batch], labels[batch])
        for name in weights:
            weights[name] -= LEARNING_RATE * gradients.pop(name)
        yield float(value)  # reading the loss sends the whole step as one request


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--device")
    options = parser.parse_args()
    with td.connect(device=options.device):
        digits = load_digits()
        weights, images, labels = initial(), td.asarray(digits.data / 16), td.asarray(digits.target)
        for step, value in enumerate(train(weights, images, labels, options.steps)):
            if not step % 20:
                print(f"step {step}: loss {value:.4f}")
        is_right = logits(weights, images[TRAIN_SIZE:]).argmax(axis=1) == labels[TRAIN_SIZE:]
        print(f"{is_right.mean():.1%} of the {len(is_right)} held-out digits are right")


if __name__ == "__main__":
    main()
