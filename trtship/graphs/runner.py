"""Running an ONNX graph on the CPU."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from trtship.bundle.input_spec import INPUT_NAME
from trtship.errors import ExportError, TrtshipError, summarize_exception
from trtship.graphs.editing import serialize_model
from trtship.runtime.backends.onnxruntime import create_cpu_session, create_session_options
from trtship.types import Float32Array


class GraphRunner:
    """Runs a graph on ONNX Runtime's CPU provider, for parity checks and calibration."""

    def __init__(
        self, content: bytes, *, simulate_int8: bool = False, concurrent_calls: int = 1, use_arena: bool = True
    ) -> None:
        """Create the session.

        Args:
            content: The serialized ONNX model.
            simulate_int8: Disable Q/DQ fusion, so that only the Q/DQ nodes round and all arithmetic is floating-point.
            concurrent_calls: The number of threads that share the runner. The cores are divided between them.
            use_arena: Retain memory between runs. This is faster, but wastes memory if there are many runners.

        Raises:
            ExportError: ONNX Runtime cannot load the graph.
        """
        options = create_session_options()
        options.intra_op_num_threads //= concurrent_calls
        options.enable_cpu_mem_arena = use_arena
        options.enable_mem_pattern = False  # a memory pattern would allocate every marked output twice
        if simulate_int8:
            options.add_session_config_entry("session.disable_quant_qdq", "1")
        try:
            self.session = create_cpu_session(content, options)
        except TrtshipError:
            raise
        except Exception as error:
            raise ExportError(
                f"ONNX Runtime cannot load the exported graph: {summarize_exception(error)}.",
                remedy="Replace the unsupported operator in the model.",
            ) from error

    @classmethod
    def with_marked_outputs(cls, model: ir.Model, values: Iterable[ir.Value], **options: Any) -> "GraphRunner":
        """Replace the outputs of `model` with `values`, in place, and create a runner for it."""
        model.graph.outputs.clear()
        model.graph.outputs.extend(values)
        return cls(serialize_model(model), **options)

    @classmethod
    def with_named_outputs(cls, model: ir.Model, tensor_names: Iterable[str], **options: Any) -> "GraphRunner":
        """Create a runner that returns the tensors in `tensor_names`. `model` is not modified."""
        model = model.clone()
        values = ir.convenience.create_value_mapping(model.graph)
        return cls.with_marked_outputs(model, [values[name] for name in tensor_names], **options)

    def __call__(self, batch: Float32Array) -> list[Float32Array]:
        outputs: list[Float32Array] = self.session.run(None, {INPUT_NAME: batch})
        # If the input is marked as an output, some ONNX Runtime versions (1.24) return a non-owning view of `batch`.
        return [batch.copy() if np.may_share_memory(output, batch) else output for output in outputs]
