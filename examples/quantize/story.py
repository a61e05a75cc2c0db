"""From a float network to an ONNX model with integer layers."""

import numpy as np
import onnxruntime

import opreg

from .layers import BITS, FakeQuantizedDense, IntegerDense
from .network import Network, accuracy, dense, load_data, train


def run(path, report):
    """Calls `report(step, accuracy)` after each step, and gives the graph that it exported."""
    rng, (training, test) = np.random.default_rng(0), load_data()

    network = Network(rng)
    graph = opreg.capture(network)(opreg.abstract(("batch", 64), np.float32))
    train(graph, training, rng, epochs=30, rate=0.3)
    report("float32", accuracy(graph, test))

    layers = []

    def new_layer():
        layers.append(FakeQuantizedDense())
        return layers[-1]

    def tested(graph):
        """The accuracy, with the observers kept from seeing the test images."""
        rates = [layer.rate.item() for layer in layers]
        for layer in layers:
            layer.rate[...] = 0
        result = accuracy(graph, test)
        for layer, rate in zip(layers, rates, strict=True):
            layer.rate[...] = rate
        return result

    quantized, count = opreg.rewrite(graph, dense, new_layer)
    train(quantized, training, rng, epochs=2, rate=0)  # Only the observers learn.
    report(f"{count} layers rewritten to {BITS} bits", tested(quantized))

    # The straight-through gradient survives in a graph of primitives, so that is what trains.
    quantized = opreg.decompose(quantized)
    train(quantized, training, rng, epochs=15, rate=0.3)
    report("fine-tuned", tested(quantized))

    # The float graph holds the same Tensors, so it has the fine-tuned biases and slopes.
    trained = (IntegerDense(a, w) for a, (w, _) in zip(layers, network.layers, strict=True))
    frozen, _ = opreg.rewrite(graph, dense, lambda: next(trained))
    report("frozen to integers", accuracy(frozen, test))

    lowered = opreg.decompose(frozen)
    report("lowered to primitives and one leaf", accuracy(lowered, test))

    opreg.onnx.export(lowered, path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    report("onnxruntime", accuracy(lambda images: session.run(None, {"images": images})[0], test))
    return lowered
