"""A test double for the `tensorrt` package, for use on the test driver. ONNX Runtime computes the network.

A plan is the graph with explicit FP16 rounding, its tensor formats and its optimization profiles. A run is a host
function on the stream, so the driver defers and captures it as it would an engine's kernels.
"""

import ctypes
import math
import pickle
from enum import IntEnum
from types import SimpleNamespace

import numpy as np
import onnxruntime

from trtship.graphs.editing import parse_model, serialize_model
from trtship.graphs.fp16 import emulate_fp16

__version__ = "0.0.test"

_driver = ctypes.CDLL("libcuda.so.1")
_HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

float16, float32 = np.dtype("float16"), np.dtype("float32")
TensorFormat = IntEnum("TensorFormat", {"LINEAR": 0, "HWC8": 2})
BuilderFlag = IntEnum("BuilderFlag", "TF32")
NetworkDefinitionCreationFlag = IntEnum("NetworkDefinitionCreationFlag", "STRONGLY_TYPED")
ExecutionContextAllocationStrategy = IntEnum("ExecutionContextAllocationStrategy", "USER_MANAGED")
ProfilingVerbosity = IntEnum("ProfilingVerbosity", "DETAILED")


class ILogger:
    Severity = IntEnum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE", start=0)


class IProgressMonitor:
    pass


class IProfiler:
    pass


class INetworkDefinition:
    def get_input(self, index):
        return self.tensors[index]

    def get_output(self, index):
        return self.tensors[1 + index]


class OnnxParser:
    def __init__(self, network, logger):
        self._network = network

    def parse(self, content):
        network, model = self._network, parse_model(content)
        network.num_outputs = len(model.graph.outputs)
        network.tensors = [
            SimpleNamespace(name=value.name, dtype=value.dtype.numpy(), allowed_formats=1 << TensorFormat.LINEAR)
            for value in (*model.graph.inputs, *model.graph.outputs)
        ]
        network.graph = serialize_model(emulate_fp16(model))
        return True


class IOptimizationProfile:
    def set_shape(self, name, minimum, optimum, maximum):
        self.minimum, self.optimum, self.maximum = minimum, optimum, maximum


class IBuilderConfig:
    def __init__(self):
        self.profiles = []
        self.add_optimization_profile = self.profiles.append

    def clear_flag(self, flag):
        pass

    def create_timing_cache(self, content):
        return SimpleNamespace(serialize=lambda: content)

    def set_timing_cache(self, cache, ignore_mismatch):
        self.get_timing_cache = lambda: cache
        return True


class Builder:
    create_builder_config, create_optimization_profile = IBuilderConfig, IOptimizationProfile

    def __init__(self, logger):
        self.logger = logger

    def create_network(self, flags):
        return INetworkDefinition()

    def build_serialized_network(self, network, config):
        return pickle.dumps((network.graph, network.tensors, config.profiles))


class Runtime:
    def __init__(self, logger):
        self._logger = logger

    def deserialize_cuda_engine(self, plan):
        return ICudaEngine(*pickle.loads(plan), self._logger)


class ICudaEngine:
    device_memory_size_v2 = 1024

    def __init__(self, graph, tensors, profiles, logger):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        self.session = onnxruntime.InferenceSession(graph, options, disabled_optimizers=["WeightBiasQuantization"])
        self.tensors, self.profiles, self.logger = {tensor.name: tensor for tensor in tensors}, profiles, logger
        self.num_optimization_profiles = len(profiles)

    def get_tensor_dtype(self, name):
        return self.tensors[name].dtype

    def get_tensor_format(self, name, profile_index=0):
        return TensorFormat(int(math.log2(self.tensors[name].allowed_formats)))

    def create_execution_context(self, strategy):
        return IExecutionContext(self)


class IExecutionContext:
    def __init__(self, engine):
        self.engine, self.active_optimization_profile, self.profiler = engine, 0, None
        self._shape, self._addresses, self._has_memory, self._host_functions = None, {}, False, {}

    def set_optimization_profile_async(self, index, stream):
        self.active_optimization_profile, self._shape = index, None
        return index < self.engine.num_optimization_profiles

    def set_input_shape(self, name, shape):
        profile = self.engine.profiles[self.active_optimization_profile]
        bounds = zip(profile.minimum, shape, profile.maximum, strict=True)
        self._shape = tuple(shape) if all(low <= size <= high for low, size, high in bounds) else None
        return self._shape is not None

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return name in self.engine.tensors

    def set_device_memory(self, address, size):
        self._has_memory = size >= self.engine.device_memory_size_v2 and _get_capacity(address) >= size

    def execute_async_v3(self, stream):
        if not (self._shape and self._has_memory and self._addresses.keys() == self.engine.tensors.keys()):
            return False
        engine, shape, addresses = self.engine, self._shape, dict(self._addresses)
        key = (shape, *addresses.values())
        if key not in self._host_functions:  # a captured graph stores the function pointer
            capacities = {name: _get_capacity(address) for name, address in addresses.items()}
            self._host_functions[key] = _HostFunction(lambda _: _run_network(engine, shape, addresses, capacities))
        if self.profiler:
            self.profiler.report_layer_time("network", 1.0)
        return _driver.cuLaunchHostFunc(ctypes.c_void_p(stream), self._host_functions[key], None) == 0


def _get_capacity(address):
    """The number of bytes from `address` to the end of its allocation."""
    start, size = ctypes.c_size_t(), ctypes.c_size_t()
    status = _driver.cuMemGetAddressRange(ctypes.byref(start), ctypes.byref(size), ctypes.c_void_p(address))
    return 0 if status else start.value + size.value - address


def _run_network(engine, input_shape, addresses, capacities):
    def view_tensor(name, shape):
        """An array in NCHW index order, over the memory order that TensorRT documents for the tensor's format."""
        memory, dtype = (ctypes.c_char * capacities[name]).from_address(addresses[name]), engine.get_tensor_dtype(name)
        if engine.get_tensor_format(name) == TensorFormat.LINEAR:
            return np.ndarray(shape, dtype, memory)
        count, channels, height, width = shape
        padded = np.ndarray((count, height, width, (channels + 7) // 8 * 8), dtype, memory)
        return padded[..., :channels].transpose(0, 3, 1, 2)

    input_name, *output_names = engine.tensors
    outputs = engine.session.run(output_names, {input_name: view_tensor(input_name, input_shape).copy()})
    for name, output in zip(output_names, outputs, strict=True):
        view_tensor(name, output.shape)[...] = output
