"""OpenAPI definitions for the routes that parse their own request bodies, which FastAPI cannot infer.

The result schema is generated from `trtship.runtime.result_schema`.
"""

from dataclasses import asdict
from typing import Any

from pydantic import TypeAdapter

from trtship.runtime.result_schema import ResultJson
from trtship.runtime.results import PredictOptions
from trtship.serving.http.protocol import InferenceRequest
from trtship.serving.http.uploads import SOURCE_PARAMETER
from trtship.serving.parameters import OPTION_TYPES

OpenApiObject = dict[str, Any]

_FILE_SCHEMA = {"type": "string", "format": "binary"}
_ERROR_DESCRIPTIONS = {
    "400": "The request is malformed, or an option is invalid.",
    "401": "The bearer token is missing or invalid.",
    "403": "The server has no token, and the request is cross-origin or its Host is not localhost.",
    "408": "The upload timed out.",
    "413": "The request or the image exceeds a size limit.",
    "415": "The body is not in a supported image format.",
    "422": "The image is corrupt or truncated.",
    "500": "Inference failed, or the network's output contains NaN or infinity.",
    "503": "The request queue is full. Retry after the number of seconds in Retry-After.",
}


def describe_predict_route() -> OpenApiObject:
    """The `openapi_extra` of POST /predict."""
    source_parameter = {
        "name": SOURCE_PARAMETER,
        "in": "query",
        "schema": {"type": "string"},
        "description": "Returned unchanged as the result's `source`.",
    }
    option_parameters = [
        {
            "name": name,
            "in": "query",
            "schema": TypeAdapter(OPTION_TYPES[name]).json_schema(),
            "description": f"Defaults to {default}, unless the server was started with another value.",
        }
        for name, default in asdict(PredictOptions()).items()
    ]
    form_schema = {"type": "object", "properties": {"image": _FILE_SCHEMA}}
    json_content = {"application/json": {"schema": _create_reference(ResultJson)}}
    ndjson_content = {"application/x-ndjson": {"schema": {"type": "string"}}}
    return {
        "parameters": [source_parameter, *option_parameters],
        "requestBody": {
            "required": True,
            "content": {
                "application/octet-stream": {"schema": _FILE_SCHEMA},
                "multipart/form-data": {"schema": form_schema},
            },
        },
        "responses": {
            "200": {"description": "One JSON line per image.", "content": json_content | ndjson_content},
            **{status: {"description": text, "content": json_content} for status, text in _ERROR_DESCRIPTIONS.items()},
        },
    }


def describe_infer_route() -> OpenApiObject:
    """The `openapi_extra` of POST /v2/models/{model}/infer."""
    content = {"application/json": {"schema": _create_reference(InferenceRequest)}}
    return {
        "requestBody": {"required": True, "content": content},
        "responses": {status: {"description": text} for status, text in _ERROR_DESCRIPTIONS.items()},
    }


def complete_document(document: OpenApiObject, *, requires_token: bool) -> None:
    """Add the component schemas, the security scheme and the path parameters to `document`, in place."""
    _, definitions = TypeAdapter.json_schemas(
        [(body_type, "validation", TypeAdapter(body_type)) for body_type in (ResultJson, InferenceRequest)],
        ref_template="#/components/schemas/{model}",
    )
    document["components"] = {"schemas": definitions["$defs"]}
    if requires_token:
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]
    for path, path_item in document["paths"].items():
        path_item["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in ("model", "version")
            if f"{{{name}}}" in path
        ]


def _create_reference(body_type: type) -> OpenApiObject:
    return {"$ref": f"#/components/schemas/{body_type.__name__}"}
