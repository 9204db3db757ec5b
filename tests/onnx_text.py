"""Building small ONNX files from the text syntax, and computing their reference outputs."""

import re

import numpy as np
import onnx
import onnxruntime


def create_text_model(body, batch_size=1, size=8, **weights):
    """Return a model from `x` to `y`. In `body`, `$[1, 2]` and `$1` are int64 constants, and `B` is `batch_size`.

    Each keyword argument is a float32 initializer: an array, or the shape of random values.
    """
    initializers = []

    def add_integers(match):
        array = np.array(eval(match[1], {"B": 1 if isinstance(batch_size, str) else batch_size}), np.int64)
        initializers.append(onnx.numpy_helper.from_array(array, f"integers{len(initializers)}"))
        return initializers[-1].name

    body = re.sub(r"\$(\[[^$()]*\]|-?\d+)", add_integers, body)
    signature = f"test (float[{batch_size},3,{size},{size}] x) => (float[] y)"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {signature} {{{body}}}')
    rng = np.random.default_rng(0)
    for name, value in weights.items():
        array = rng.normal(size=value) / np.sqrt(np.prod(value[1:])) if isinstance(value, tuple) else np.asarray(value)
        initializers.append(onnx.numpy_helper.from_array(array.astype(np.float32), name))
    model.graph.initializer.extend(initializers)
    return model


def run_each_image(model, images, batch_size=1):
    """Return the flattened output of `model` for each image, which is repeated to fill `batch_size`."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    outputs = [session.run(None, {"x": np.stack([image] * batch_size)})[0] for image in images]
    return np.stack([output.reshape(batch_size, -1)[0] for output in outputs])
