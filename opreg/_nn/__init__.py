"""The layers that imported models keep whole, as ordinary built-in ops that need no framework.

The registry loads this package when one of its names is first asked for. Most functions here are
both the CPU kernel, on bare arrays, and the Composite, on Tensors, so the two cannot drift apart.
"""

from opreg._nn.activations import GELU, LOG_SOFTMAX, RELU, SIGMOID, SOFTMAX
from opreg._nn.convolutions import CONVOLUTION, MAX_POOL, TRANSPOSED_CONVOLUTION
from opreg._nn.norms import BATCH_NORM, GROUP_NORM, LAYER_NORM, RMS_NORM
from opreg._nn.products import ATTENTION, GROUPED_LINEAR, LINEAR

__all__ = [
    "ATTENTION",
    "BATCH_NORM",
    "CONVOLUTION",
    "GELU",
    "GROUPED_LINEAR",
    "GROUP_NORM",
    "LAYER_NORM",
    "LINEAR",
    "LOG_SOFTMAX",
    "MAX_POOL",
    "RELU",
    "RMS_NORM",
    "SIGMOID",
    "SOFTMAX",
    "TRANSPOSED_CONVOLUTION",
]
