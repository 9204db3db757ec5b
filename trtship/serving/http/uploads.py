"""Parsing the body and query string of POST /predict."""

from collections.abc import Callable
from dataclasses import dataclass, field

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from trtship.batch.discovery import STANDARD_INPUT
from trtship.runtime.imaging.formats import detect_format
from trtship.serving.http.errors import BadRequestError
from trtship.serving.parameters import OPTION_TYPES

SOURCE_PARAMETER = "source"


@dataclass
class Upload:
    sources: list[str] = field(default_factory=list)  # only echoed in the response, and never used as a path or URL
    images: list[bytes] = field(default_factory=list)
    parameters: list[tuple[str, str]] = field(default_factory=list)  # unparsed options, from the query and the form


def parse_upload(
    body: bytes, content_type: str, query: list[tuple[str, str]], check_image_count: Callable[[int], None]
) -> Upload:
    """Parse `body` as one encoded image or as multipart/form-data. Raises BadRequestError for an invalid form.

    `check_image_count` is called at each image part and raises past the limit, so that parsing stops early.
    """
    source = dict(query).get(SOURCE_PARAMETER)
    upload = Upload(parameters=[(name, value) for name, value in query if name != SOURCE_PARAMETER])
    media_type, media_parameters = parse_options_header(content_type)
    # Some clients declare multipart/form-data but send a raw image, as `curl -H ... --data-binary` does.
    if media_type.lower() != b"multipart/form-data" or detect_format(body):
        return Upload([source or STANDARD_INPUT], [body], upload.parameters)
    if b"boundary" not in media_parameters:
        raise BadRequestError("Content-Type has no boundary parameter. Let your HTTP library set that header.")

    def add_part(field_name: str, filename: str, content: bytes) -> None:
        if filename or detect_format(content):
            check_image_count(len(upload.images) + 1)
            upload.sources.append(source or filename or field_name)
            upload.images.append(content)
        elif field_name.replace("-", "_") in OPTION_TYPES and len(upload.parameters) < 2 * len(OPTION_TYPES):
            upload.parameters.append((field_name, content[:100].decode(errors="replace")))
        else:
            raise BadRequestError(
                f"The form field {field_name[:40]!r} is neither an image nor an option. URLs and file paths are not "
                "supported. Upload the file's content, as with curl -F image=@photo.jpg."
            )

    _parse_multipart(body, media_parameters[b"boundary"], add_part)
    if not upload.images:
        raise BadRequestError("The form contains no file. Attach an image, as with curl -F image=@photo.jpg.")
    return upload


def _parse_multipart(body: bytes, boundary: bytes, on_part: Callable[[str, str, bytes], None]) -> None:
    """Call `on_part(field_name, filename, content)` for each part.

    Starlette's form parser is unsuitable: it spools images to disk, and decodes a part without a filename as text.
    """
    header_name, header_value, chunks, is_complete = bytearray(), bytearray(), list[bytes](), False
    disposition: dict[bytes, bytes] = {}

    def finish_header() -> None:
        if header_name.lower() == b"content-disposition":
            disposition.update(parse_options_header(bytes(header_value))[1])
        header_name.clear()
        header_value.clear()

    def finish_part() -> None:
        field_name, filename = (disposition.get(key, b"").decode(errors="replace") for key in (b"name", b"filename"))
        on_part(field_name, filename, b"".join(chunks))
        disposition.clear()
        chunks.clear()

    def finish_form() -> None:
        nonlocal is_complete
        is_complete = True

    try:
        MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: header_name.extend(data[start:end]),
                "on_header_value": lambda data, start, end: header_value.extend(data[start:end]),
                "on_header_end": finish_header,
                "on_part_data": lambda data, start, end: chunks.append(data[start:end]),
                "on_part_end": finish_part,
                "on_end": finish_form,
            },
        ).write(body)
    except FormParserError as error:
        message = f"The multipart body is malformed ({error}). Check its boundary, and use CRLF line endings."
        raise BadRequestError(message) from None
    if not is_complete:
        raise BadRequestError("The multipart body is truncated: it has no closing boundary. Retry the request.")
