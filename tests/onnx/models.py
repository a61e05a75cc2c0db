"""Exports a graph, checks the file, and runs it."""

import ctypes
import tempfile
from functools import cached_property
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

import opreg

# What a run raises where an index, or a check that stands on one, fails.
FAILURES = (runtime.InvalidArgument, runtime.Fail, runtime.RuntimeException, RuntimeError)
NoKernel = runtime.NotImplemented


def session_of(model, optimize=True):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _to_runtime(array):
    """By its bits, since `run` takes no bfloat16 or float8."""
    code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    bits = array.copy().view(f"u{array.itemsize}")
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, code)


def _from_runtime(value):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(value.element_type())
    size = value.tensor_size_in_bytes()
    data = ctypes.string_at(value.data_ptr(), size) if size else b""
    return np.frombuffer(data, dtype).reshape(value.shape())


def assert_no_dead_nodes(nodes, outputs, constants=()):
    read = {name for node in nodes for name in node.input} | set(outputs)
    assert [node.name for node in nodes if read.isdisjoint(node.output)] == []
    assert set(constants) <= read


class Model:
    """Call it with the graph's flat arguments, for a list of outputs from onnxruntime."""

    def __init__(self, graph, **options):
        # The file is read at once, so thousands of exports need not wait for the disk.
        with tempfile.TemporaryDirectory() as folder, mock.patch("os.fsync", lambda file: None):
            path = Path(folder, "model.onnx")
            opreg.onnx.export(graph, path, **options)
            self.data = path.read_bytes()
        onnx.checker.check_model(self.data, full_check=True)
        self.proto = onnx.load_from_string(self.data)
        self.graph = self.proto.graph
        held = [tensor.name for tensor in self.graph.initializer]
        self.inputs = [each.name for each in self.graph.input if each.name not in held]
        self.outputs = [each.name for each in self.graph.output]
        unread = set(held) - {each.name for each in self.graph.input}
        assert_no_dead_nodes(self.graph.node, self.outputs, unread)
        for function in self.proto.functions:
            assert_no_dead_nodes(function.node, function.output)

    @property
    def operators(self):
        return [node.op_type for node in self.graph.node]

    @cached_property
    def session(self):
        return session_of(self.data)

    @cached_property
    def evaluator(self):
        return ReferenceEvaluator(self.proto)

    def feeds(self, arguments):
        return {name: np.asarray(x) for name, x in zip(self.inputs, arguments, strict=True)}

    def __call__(self, *arguments, **state):
        feeds = {name: _to_runtime(x) for name, x in (self.feeds(arguments) | state).items()}
        return list(map(_from_runtime, self.session.run_with_ort_values(None, feeds)))

    def by_reference(self, *arguments):
        return self.evaluator.run(None, self.feeds(arguments))


def exported(fn, *examples, dynamic=False, **options):
    return Model(opreg.capture(fn, dynamic=dynamic)(*examples), **options)
