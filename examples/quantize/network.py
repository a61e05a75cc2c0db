"""A small float network for scikit-learn's digits, and its training."""

from itertools import pairwise

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import opreg


def load_data():
    """Images and labels to train on, and others to test on."""
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split((images / 16).astype(np.float32), labels, random_state=0)
    return parts[::2], parts[1::2]


def parameter(array):
    return opreg.tensor(array, dtype=np.float32, requires_grad=True)


def dense(x, weight, bias):
    return x @ weight + bias


class PRelu:
    """An activation with a learnt slope for each channel. The chip has a unit for it."""

    def __init__(self, channels):
        self.slope = parameter(np.full(channels, 0.25))

    def __call__(self, x):
        return np.maximum(x, 0) + self.slope * np.minimum(x, 0)


class Network:
    def __init__(self, rng, sizes=(64, 32, 16, 10)):
        self.layers = [
            (parameter(rng.normal(0, (2 / n) ** 0.5, (n, m))), parameter(np.zeros(m)))
            for n, m in pairwise(sizes)
        ]
        # One node in every graph, with the slope among its inputs.
        self.activation = opreg.leaf("chip::prelu", PRelu(sizes[1]))

    def __call__(self, images):
        first, second, third = self.layers
        hidden = self.activation(dense(images, *first))
        hidden = np.maximum(dense(hidden, *second), 0)
        return dense(hidden, *third)


def cross_entropy(logits, labels):
    logits = logits - logits.max(axis=1, keepdims=True)
    return (np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(labels)), labels]).mean()


def train(graph, data, rng, epochs, rate):
    """Gradient descent on the graph's parameters, at a rate that falls to zero."""
    images, labels = data
    weights = [each for each in graph.parameters if each.requires_grad]
    for epoch in range(epochs):
        for batch in np.array_split(rng.permutation(len(labels)), len(labels) // 64):
            gradients = opreg.grad(cross_entropy(graph(images[batch]), labels[batch]), weights)
            with opreg.no_grad():
                for weight, gradient in zip(weights, gradients, strict=True):
                    weight -= rate * (1 - epoch / epochs) * gradient


def accuracy(predict, data):
    images, labels = data
    with opreg.no_grad():
        return float(np.mean(np.asarray(predict(images)).argmax(axis=1) == labels))
