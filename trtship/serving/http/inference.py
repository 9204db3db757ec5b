"""The handlers of POST /predict and POST /v2/models/{model}/infer."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from trtship.runtime.imaging.images import Pixels
from trtship.runtime.model import OptionOverrides, get_outcome
from trtship.runtime.results import Failure, Result, format_json_line
from trtship.serving.http import protocol
from trtship.serving.http.admission import AdmissionController
from trtship.serving.http.errors import HttpError, get_failure_status
from trtship.serving.http.metrics import ServerMetrics
from trtship.serving.http.model_manager import ModelManager, VersionedModel
from trtship.serving.http.uploads import parse_upload
from trtship.serving.parameters import parse_inference_parameters, parse_options

_VERSION_HEADER = "Trtship-Version"


@dataclass(frozen=True)
class InferenceHandler:
    model_name: str
    manager: ModelManager
    admission: AdmissionController
    metrics: ServerMetrics

    async def handle_predict(self, request: Request) -> Response:
        """Run inference on one encoded image, or on the files of a multipart form.

        The response has one JSON line per image, as `trtship predict` prints it. It is a 200 if any image succeeded.
        """
        with self.admission.open_reservation() as reservation:
            upload = parse_upload(
                await self.admission.read_body(request, reservation),
                request.headers.get("content-type", ""),
                request.query_params.multi_items(),
                self.admission.check_image_count,
            )
            options = parse_options(upload.parameters)
            self.admission.reserve_images(reservation, len(upload.images))
            served = self.manager.active
            outcomes = await self._predict_images(served, upload.images, options, request)
        body = "".join(
            f"{format_json_line(source, outcome)}\n" for source, outcome in zip(upload.sources, outcomes, strict=True)
        )
        status = min(get_failure_status(outcome) if isinstance(outcome, Failure) else 200 for outcome in outcomes)
        media_type = "application/json" if len(outcomes) == 1 else "application/x-ndjson"
        return Response(body, status, {_VERSION_HEADER: served.version}, media_type)

    async def handle_infer(self, request: Request) -> Response:
        """Run an Open Inference Protocol request.

        One invalid image fails the request, so that it cannot be mistaken for an image without detections.
        """
        self.resolve_model(request)
        with self.admission.open_reservation() as reservation:
            inference_request, images = protocol.parse_request(
                await self.admission.read_body(request, reservation),
                request.headers.get(protocol.JSON_LENGTH_HEADER),
                self.admission.check_image_count,
            )
            served = self.resolve_model(request)  # the model may have been swapped during the upload
            options = parse_inference_parameters(inference_request.parameters or {})
            outputs = protocol.select_outputs(inference_request, served.outputs)
            self.admission.reserve_images(reservation, len(images))
            outcomes = await self._predict_images(served, images, options, request)
        results = []
        for index, outcome in enumerate(outcomes):
            if isinstance(outcome, Failure):
                raise HttpError(get_failure_status(outcome), outcome.kind, outcome.format_with_index(index))
            results.append(outcome)
        metadata = {"model_name": self.model_name, "model_version": served.version}
        if inference_request.id is not None:
            metadata["id"] = inference_request.id
        return protocol.build_response(metadata, outputs, results)

    def resolve_model(self, request: Request) -> VersionedModel:
        """Return the active model. Raises HttpError 404 if the path has another model name or version.

        Version "1" is an alias of the active version, as in a repository that `trtship triton` writes.
        """
        served, path_parameters = self.manager.active, request.path_params
        version = path_parameters.get("version", "1")
        if path_parameters["model"] != self.model_name or version not in ("1", served.version):
            message = f"Unknown model or version. This server has only {self.model_name}, version {served.version}."
            raise HttpError(404, "not_found", message)
        return served

    async def _predict_images(
        self, served: VersionedModel, images: Sequence[bytes | Pixels], options: OptionOverrides, request: Request
    ) -> list[Result | Failure]:
        """Return one outcome per image. If the client disconnects, cancel them and raise ClientDisconnect."""
        futures = [served.model.submit(image, **options) for image in images]
        completion = asyncio.gather(*map(asyncio.wrap_future, futures), return_exceptions=True)
        disconnection = asyncio.ensure_future(request.receive())  # after the body, only http.disconnect can follow
        disconnection.add_done_callback(lambda _: completion.cancel())
        try:
            await completion
        except asyncio.CancelledError:
            if disconnection.done():
                raise ClientDisconnect from None
            raise
        finally:
            disconnection.cancel()
        try:
            outcomes = [get_outcome(future) for future in futures]
        except Exception:
            self.manager.needs_health_check = True
            raise
        for kind, count in Counter(getattr(outcome, "kind", "ok") for outcome in outcomes).items():
            self.metrics.image_counter.labels(kind).inc(count)
        return outcomes
