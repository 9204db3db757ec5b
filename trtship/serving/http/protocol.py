"""Requests and responses of the Open Inference Protocol (KServe v2), with the binary tensor data extension."""

import base64
import json
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, ValidationError
from starlette.responses import Response

from trtship.runtime.imaging.images import Pixels
from trtship.runtime.results import Result
from trtship.serving.http.errors import BadRequestError, HttpError
from trtship.serving.tensors import IMAGE_INPUT, ResultTensor

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"

_MAX_JSON_VALUES = 4_000_000  # each parsed value takes tens of bytes of memory
_EXPECTED_INPUT = (
    f"Expected one input named {IMAGE_INPUT.name!r}: encoded images as BYTES, or RGB pixels as UINT8 with shape "
    "[height, width, 3] or [images, height, width, 3]."
)


class RequestOutput(BaseModel):
    name: str
    parameters: dict[str, Any] | None = None


class RequestInput(RequestOutput):
    shape: list[Annotated[int, Field(ge=0, lt=1 << 32)]] = Field(max_length=8, fail_fast=True)
    datatype: str
    data: list[Any] | None = Field(None, description="Base64-encoded images, or pixel values. Omit for binary data.")


class InferenceRequest(BaseModel):
    id: str | None = None
    parameters: dict[str, Any] | None = None
    inputs: list[RequestInput] = Field(fail_fast=True)
    outputs: list[RequestOutput] | None = Field(None, max_length=1000, fail_fast=True)


def parse_request(
    body: bytes, json_length_header: str | None, check_image_count: Callable[[int], None]
) -> tuple[InferenceRequest, Sequence[bytes | Pixels]]:
    """Parse `body` into the request and its images. Raises HttpError 400 or 413.

    `check_image_count` is called with the number of images before they are extracted, and raises if it is too high.
    """
    json_length = len(body) if json_length_header is None else _parse_json_length(json_length_header, len(body))
    if sum(body.count(delimiter, 0, json_length) for delimiter in b",[{") > _MAX_JSON_VALUES:
        message = f"The JSON exceeds the limit of {_MAX_JSON_VALUES:,} values. Send the tensor as binary data."
        raise HttpError(413, "too_large", message)
    try:
        request = InferenceRequest.model_validate_json(body[:json_length])
    except ValidationError as error:
        first_error = error.errors(include_input=False)[0]
        location = ".".join(map(str, first_error["loc"])) or "Request body"
        message = f"{location}: {first_error['msg']}. See /docs, or POST the encoded image to /predict."
        raise BadRequestError(message) from None
    if [tensor.name for tensor in request.inputs] != [IMAGE_INPUT.name]:
        raise BadRequestError(_EXPECTED_INPUT)
    (tensor,), binary_data = request.inputs, memoryview(body)[json_length:]
    binary_data_size = (tensor.parameters or {}).get("binary_data_size")
    if (binary_data_size is None) == (tensor.data is None):
        raise BadRequestError("The input must have exactly one of data and the parameter binary_data_size.")
    if (binary_data_size or 0) != len(binary_data):
        raise BadRequestError(
            f"binary_data_size does not match the {len(binary_data)} bytes that follow the JSON. "
            f"Check it and {JSON_LENGTH_HEADER}."
        )
    if not math.prod(tensor.shape):
        raise BadRequestError(f"The input is empty, with shape {tensor.shape}. Send at least one image.")
    read_images = {"BYTES": _read_encoded_images, "UINT8": _read_pixel_arrays}.get(tensor.datatype)
    if read_images is None:
        raise BadRequestError(f"Unsupported datatype {tensor.datatype[:40]!r}. {_EXPECTED_INPUT}")
    images = read_images(tensor, binary_data, check_image_count)
    tensor.data = None  # frees the parsed JSON values while the images are queued
    return request, images


def select_outputs(request: InferenceRequest, available: Sequence[ResultTensor]) -> list[tuple[ResultTensor, bool]]:
    """Return a (tensor, is_binary) pair for each requested output, or for every output if `request` lists none."""
    outputs_by_name, selected = {output.name: output for output in available}, {}
    is_binary_default = (request.parameters or {}).get("binary_data_output", False)
    for requested in request.outputs or [RequestOutput(name=name) for name in outputs_by_name]:
        name, parameters = requested.name, requested.parameters or {}
        if name not in outputs_by_name:
            raise BadRequestError(f"Unknown output {name[:40]!r}. Use one of: {', '.join(outputs_by_name)}.")
        if parameters.get("classification") or "shared_memory_region" in parameters:
            raise BadRequestError(
                "Triton's classification and shared memory extensions are not supported. Use top_k and binary data."
            )
        selected[name] = (outputs_by_name[name], bool(parameters.get("binary_data", is_binary_default)))
    return list(selected.values())


def build_response(
    metadata: dict[str, str], outputs: Sequence[tuple[ResultTensor, bool]], results: Sequence[Result]
) -> Response:
    """Serialize `results` as the `outputs` from `select_outputs`. `metadata` has the other top-level JSON fields."""
    entries, binary_chunks = [], []
    for output, is_binary in outputs:
        array, is_string = output.stack_results(results), output.datatype == "BYTES"
        entry = {**output.to_dict(), "shape": array.shape}
        if is_binary:
            binary_chunks.append(b"".join(map(_add_length_prefix, array.flat)) if is_string else array.tobytes())
            entry["parameters"] = {"binary_data_size": len(binary_chunks[-1])}
        else:
            entry["data"] = [element.decode() for element in array.flat] if is_string else array.ravel().tolist()
        entries.append(entry)
    json_body = json.dumps({**metadata, "outputs": entries}).encode()
    if not binary_chunks:
        return Response(json_body, media_type="application/json")
    headers = {JSON_LENGTH_HEADER: str(len(json_body))}
    return Response(b"".join([json_body, *binary_chunks]), 200, headers, "application/octet-stream")


def _add_length_prefix(element: bytes) -> bytes:
    return len(element).to_bytes(4, "little") + element


def _parse_json_length(text: str, body_size: int) -> int:
    if not (text.isdecimal() and len(text) < 20 and int(text) <= body_size):
        raise BadRequestError(
            f"{JSON_LENGTH_HEADER} must be an integer from 0 to the body size ({body_size}), got {text[:40]!r}."
        )
    return int(text)


def _flatten_data(data: list[Any]) -> list[Any]:
    """The protocol allows `data` to be flat, or nested with one level per axis."""
    while data and all(isinstance(element, list) for element in data):
        data = [value for element in data for value in element]
    return data


def _check_element_count(tensor: RequestInput, element_count: int) -> None:
    if element_count != math.prod(tensor.shape):
        raise BadRequestError(f"The input's data does not match its shape {tensor.shape}. {_EXPECTED_INPUT}")


def _read_encoded_images(
    tensor: RequestInput, binary_data: memoryview, check_image_count: Callable[[int], None]
) -> Sequence[bytes | Pixels]:
    """Each element is a base64 string in JSON, or has a 4-byte little-endian length prefix in `binary_data`."""
    check_image_count(image_count := math.prod(tensor.shape))
    if tensor.data is not None:
        _check_element_count(tensor, len(elements := _flatten_data(tensor.data)))
        line_breaks = str.maketrans("", "", "\r\n")
        try:
            return [base64.b64decode(element.translate(line_breaks), validate=True) for element in elements]
        except (AttributeError, ValueError):
            message = "Each element of data must be a base64-encoded image. URLs and file paths are not supported."
            raise BadRequestError(message) from None
    images: list[bytes] = []
    while len(images) < image_count and (end := 4 + int.from_bytes(binary_data[:4], "little")) <= len(binary_data):
        images.append(bytes(binary_data[4:end]))
        binary_data = binary_data[end:]
    _check_element_count(tensor, -1 if binary_data else len(images))  # trailing bytes are a mismatch too
    return images


def _read_pixel_arrays(
    tensor: RequestInput, binary_data: memoryview, check_image_count: Callable[[int], None]
) -> Sequence[bytes | Pixels]:
    if len(tensor.shape) not in (3, 4) or tensor.shape[-1] != 3:
        raise BadRequestError(f"Invalid shape {tensor.shape} for UINT8. {_EXPECTED_INPUT}")
    check_image_count(math.prod(tensor.shape[:-3]))
    try:
        values = binary_data if tensor.data is None else bytes(_flatten_data(tensor.data))
    except (TypeError, ValueError):
        raise BadRequestError("UINT8 data must contain only integers from 0 to 255.") from None
    _check_element_count(tensor, len(values))
    return list(np.frombuffer(values, np.uint8).reshape(-1, *tensor.shape[-3:]))
