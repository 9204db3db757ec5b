"""The runners of the peers' environment: plain serial scripts, Ultralytics and trtutils. It must not import trtship."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from benchmarks.peers.speed.worker import NO_DETECTION, SOURCE_IMAGE_SET, PeerJob, PeerRunner, create_serial_runner

_CONFIDENCE, _IOU = 0.25, 0.45
_PAD_COLOR = (114, 114, 114)
_CALIBRATION_IMAGE_COUNT = 64


def _decode_bgr(encoded: bytes) -> Any:
    return cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR)


def _preprocess_image(job: PeerJob, encoded: bytes) -> Any:
    """Uses OpenCV's resize, which is faster than the antialiased resize that classifiers are trained with."""
    image = _decode_bgr(encoded)
    height, width = image.shape[:2]
    scale = job.resize_to / (max(height, width) if job.is_detector else min(height, width))
    image = cv2.resize(image, (max(round(width * scale), 1), max(round(height * scale), 1)))
    pad_height, pad_width = job.height - image.shape[0], job.width - image.shape[1]  # negative for a center crop
    if job.is_detector:
        borders = pad_height // 2, pad_height - pad_height // 2, pad_width // 2, pad_width - pad_width // 2
        image = cv2.copyMakeBorder(image, *borders, cv2.BORDER_CONSTANT, value=_PAD_COLOR)
    else:
        image = image[-pad_height // 2 :, -pad_width // 2 :][: job.height, : job.width]
    return cv2.dnn.blobFromImage(image, 1 / 255, swapRB=True)


def _postprocess_boxes(rows: Any) -> int:
    """Run NMS on rows of (cx, cy, width, height, objectness, *class probabilities), and return the top class id."""
    rows = rows[rows[:, 4] > _CONFIDENCE]
    scores = rows[:, 5:] * rows[:, 4:5]
    class_ids, xywh = scores.argmax(axis=1), np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4]])
    indices = cv2.dnn.NMSBoxesBatched(xywh.tolist(), scores.max(axis=1), class_ids, _CONFIDENCE, _IOU)
    return int(class_ids[indices[0]]) if len(indices) else NO_DETECTION


def _postprocess_scores(scores: Any) -> int:
    return int(scores.argsort()[-1])


def _create_script_runner(job: PeerJob, run_network: Callable[[Any], Any]) -> PeerRunner:
    postprocess_output = _postprocess_boxes if job.is_detector else _postprocess_scores
    return create_serial_runner(lambda encoded: postprocess_output(run_network(_preprocess_image(job, encoded))[0]))


def _load_openvino_model(job: PeerJob, export_name: str, *, int8: bool) -> Any:
    import openvino

    model = openvino.Core().read_model(job.get_path(f"{export_name}.onnx"))
    if not int8:
        return model
    import nncf

    dataset = nncf.Dataset(
        job.read_images(SOURCE_IMAGE_SET)[:_CALIBRATION_IMAGE_COUNT], partial(_preprocess_image, job)
    )
    # Box decoding stays in floating point: quantizing it leaves no detections.
    ignored_scope = nncf.IgnoredScope(names=_list_nodes_after_last_convolutions(model) if job.is_detector else [])
    return nncf.quantize(model, dataset, preset=nncf.QuantizationPreset.MIXED, ignored_scope=ignored_scope)


def _list_nodes_after_last_convolutions(model: Any) -> list[str]:
    visited_names, stack = set(), list(model.get_results())
    while stack:
        node = stack.pop()
        if node.get_type_name() not in ("Convolution", "Constant") and node.get_friendly_name() not in visited_names:
            visited_names.add(node.get_friendly_name())
            stack += [value.get_node() for value in node.input_values()]
    return sorted(visited_names)


def _create_openvino_runner(job: PeerJob, *, int8: bool) -> PeerRunner:
    import openvino

    compiled_model = openvino.Core().compile_model(_load_openvino_model(job, "plain", int8=int8), "CPU")
    return _create_script_runner(job, lambda tensor: compiled_model(tensor)[0])


def _create_onnxruntime_runner(job: PeerJob) -> PeerRunner:
    import onnxruntime

    provider = "CUDAExecutionProvider" if job.gpu else "CPUExecutionProvider"
    model_path = job.get_path("plain.fp16.onnx" if job.gpu else "plain.onnx")
    session = onnxruntime.InferenceSession(model_path, providers=[provider])
    if provider not in session.get_providers():
        raise RuntimeError(f"{provider} is not available; the session has {session.get_providers()}.")
    return _create_script_runner(job, lambda tensor: session.run(None, {"images": tensor})[0])


def _build_serialized_engine(serialized_onnx: bytes) -> bytes:
    import tensorrt

    logger = tensorrt.Logger()
    tensorrt.init_libnvinfer_plugins(logger, "")
    builder = tensorrt.Builder(logger)
    network = builder.create_network(1 << int(tensorrt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = tensorrt.OnnxParser(network, logger)
    if not parser.parse(serialized_onnx):
        raise RuntimeError(parser.get_error(0))
    return bytes(builder.build_serialized_network(network, builder.create_builder_config()))


def _create_tensorrt_runner(job: PeerJob) -> PeerRunner:
    import tensorrt
    import torch

    runtime = tensorrt.Runtime(tensorrt.Logger())
    engine = runtime.deserialize_cuda_engine(_build_serialized_engine(job.get_path("plain.fp16.onnx").read_bytes()))
    context = engine.create_execution_context()
    input_buffer, output_buffer = (torch.empty(tuple(engine.get_tensor_shape(name)), device="cuda") for name in engine)

    # The default argument keeps `runtime` and `engine` alive for as long as `context` is used.
    def run_network(tensor: Any, keep_alive: object = (runtime, engine)) -> Any:
        input_buffer.copy_(torch.from_numpy(tensor))
        context.execute_v2([input_buffer.data_ptr(), output_buffer.data_ptr()])
        return output_buffer.cpu().numpy()

    return _create_script_runner(job, run_network)


def _create_ultralytics_runner(job: PeerJob) -> PeerRunner:
    """Ultralytics cannot load the source checkpoint, so it gets the same network as TensorRT FP16 or OpenVINO INT8."""
    from ultralytics import YOLO, settings

    settings.update(sync=False)
    task, image_size = "detect" if job.is_detector else "classify", [job.height, job.width]
    metadata = json.dumps({"task": task, "batch": 1, "stride": 32, "imgsz": image_size, "names": job.labels})
    if job.gpu:
        model_path = job.get_path("model.engine")
        plan = _build_serialized_engine(job.get_path("ultralytics.fp16.onnx").read_bytes())
        model_path.write_bytes(len(metadata).to_bytes(4, "little") + metadata.encode() + plan)
    else:
        import openvino

        model_path = job.get_path("int8_openvino_model")
        openvino.save_model(_load_openvino_model(job, "ultralytics", int8=True), model_path / "model.xml")
        (model_path / "metadata.yaml").write_text(metadata)
    model = YOLO(model_path, task=task)

    def predict_class(encoded: bytes) -> int:
        (result,) = model.predict(_decode_bgr(encoded), imgsz=image_size, conf=_CONFIDENCE, iou=_IOU, verbose=False)
        return int(next(iter(result.boxes.cls), NO_DETECTION) if job.is_detector else result.probs.top1)

    return create_serial_runner(predict_class)


def _create_trtutils_runner(job: PeerJob) -> PeerRunner:
    from trtutils import TRTEngine
    from trtutils.impls.yolo import YOLO

    engine_path = job.get_path("trtutils.engine")
    if not job.is_detector:
        engine_path.write_bytes(_build_serialized_engine(job.get_path("plain.fp16.onnx").read_bytes()))
        engine = TRTEngine(engine_path)
        return _create_script_runner(job, lambda tensor: engine.execute([tensor])[0])
    serialized_onnx = _append_efficient_nms(job.get_path("ultralytics.fp16.onnx"), len(job.labels))
    engine_path.write_bytes(_build_serialized_engine(serialized_onnx))
    model = YOLO(engine_path, preprocessor="cuda", conf_thres=_CONFIDENCE, nms_iou_thres=_IOU)

    def predict_class(encoded: bytes) -> int:
        return next((class_id for _, _, class_id in model.end2end(_decode_bgr(encoded))), NO_DETECTION)

    return create_serial_runner(predict_class)


def _append_efficient_nms(onnx_path: Path, class_count: int) -> bytes:
    """Return the serialized model with TensorRT's EfficientNMS plugin appended, which trtutils requires."""
    import onnx
    from onnx import TensorProto, helper

    model = onnx.load(onnx_path)
    graph = model.graph
    output_types = {
        "num_dets": TensorProto.INT32,
        "det_boxes": TensorProto.FLOAT,
        "det_scores": TensorProto.FLOAT,
        "det_classes": TensorProto.INT32,
    }
    attributes: dict[str, Any] = {"score_threshold": _CONFIDENCE, "iou_threshold": _IOU, "max_output_boxes": 300}
    attributes |= {"background_class": -1, "score_activation": 0, "box_coding": 1, "plugin_version": "1"}
    graph.initializer.append(helper.make_tensor("nms_split", TensorProto.INT64, [2], [4, class_count]))
    graph.node.append(helper.make_node("Transpose", [graph.output.pop().name], ["nms_rows"], perm=[0, 2, 1]))
    graph.node.append(helper.make_node("Split", ["nms_rows", "nms_split"], ["nms_boxes", "nms_scores"], axis=2))
    graph.node.append(helper.make_node("EfficientNMS_TRT", ["nms_boxes", "nms_scores"], [*output_types], **attributes))
    graph.output.extend(helper.make_tensor_value_info(name, dtype, None) for name, dtype in output_types.items())
    return bytes(model.SerializeToString())


OPENVINO_INT8_RUNNER_NAME = "Plain script, OpenVINO INT8"
CPU_RUNNERS = {
    OPENVINO_INT8_RUNNER_NAME: partial(_create_openvino_runner, int8=True),
    "Plain script, OpenVINO": partial(_create_openvino_runner, int8=False),
}
GPU_RUNNERS = {"Plain script, TensorRT FP16": _create_tensorrt_runner, "trtutils": _create_trtutils_runner}
PORTABLE_RUNNERS = {"Plain script, ONNX Runtime": _create_onnxruntime_runner, "Ultralytics": _create_ultralytics_runner}
PEER_RUNNERS: dict[str, Any] = {**CPU_RUNNERS, **GPU_RUNNERS, **PORTABLE_RUNNERS}
