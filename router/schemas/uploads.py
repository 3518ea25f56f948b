"""Multipart bodies that go to another server. Only their `model` field is read, and replaced."""

import base64
import re
import secrets
from email.message import Message
from email.parser import BytesHeaderParser
from email.utils import collapse_rfc2231_value
from itertools import pairwise

from engine_proc.protocol import RequestError, Upload

_MOST_PARTS = 1000
_LONGEST_HEADERS = 8 << 10
_LONGEST_NAME = 1024


def read_upload(content_type: str, body: bytes | bytearray) -> tuple[str, Upload]:
    """Returns the model that the body names, and the body around that. Raises `RequestError`."""
    (header := Message())["Content-Type"] = content_type
    boundary = header.get_boundary()
    if not boundary or not (content_type.isascii() and content_type.isprintable()):
        raise RequestError("The Content-Type of a multipart body needs a boundary.")
    marks = []
    for mark in re.finditer(b"--" + re.escape(boundary.encode()), body):
        if not mark.start() or body.endswith(b"\r\n", 0, mark.start()):
            marks.append(mark.span())
        elif body.endswith(b"\n", 0, mark.start()):  # another parser might see a part here
            raise RequestError("The lines of a multipart body must end with CRLF.")
        if len(marks) > _MOST_PARTS + 1:
            raise RequestError(f"The body has more than {_MOST_PARTS:,} parts, which is the limit.")
    if not marks or not body.startswith(b"--", marks[-1][1]):
        raise RequestError("The multipart body does not end with its boundary.")
    values = []
    for (_, start), (end, _) in pairwise(marks):
        if (gap := body.find(b"\r\n\r\n", start, min(end, start + _LONGEST_HEADERS))) < 0:
            raise RequestError(
                "A part of the multipart body has no headers, or over 8 KiB of them."
            )
        headers = BytesHeaderParser().parsebytes(bytes(body[start:gap]).lstrip())
        name = headers.get_param("name", "", "Content-Disposition")
        if collapse_rfc2231_value(name) == "model":
            values.append((gap + 4, max(gap + 4, end - 2)))
    if len(values) != 1:
        raise RequestError("A multipart body must have one field named model.", param="model")
    ((start, end),) = values
    model = body[start : min(end, start + _LONGEST_NAME)].decode(errors="replace")
    return model, _upload(content_type, memoryview(body)[:start], memoryview(body)[end:])


def file_upload(name: str, content: bytes) -> Upload:
    """Returns a body with the model and one file."""
    boundary = secrets.token_hex(16)
    head = f"--{boundary}\r\nContent-Disposition: form-data; name="
    before = f'{head}"model"\r\n\r\n'
    file = f'\r\n{head}"file"; filename="{name}"\r\n\r\n'.encode() + content
    after = file + f"\r\n--{boundary}--\r\n".encode()
    return _upload(f"multipart/form-data; boundary={boundary}", before.encode(), after)


def _upload(content_type: str, *halves: bytes | memoryview) -> Upload:
    before, after = (base64.b64encode(half).decode() for half in halves)
    return Upload(content_type, before, after)
