"""Reads the multipart form of `POST /screenings` into memory.

Starlette's form parser does not fit: it spools a part above 1 MiB to a temporary file, decodes a part without a file
name as text, and accepts a form that is cut off.
"""

import re
import zlib
from dataclasses import dataclass, field
from typing import NamedTuple

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.exceptions import HTTPException
from starlette.requests import Request

ID_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._:+@=-]{0,127}$"  # valid in a URL path without escaping
_ID_FIELD = "id"
_MAX_BUFFERED_ID_BYTES = 256
_MIN_IDENTIFYING_BYTES = 2**15  # different scans can share a shorter prefix: a header and blank rows


@dataclass
class _Part:
    size: int = 0
    crc32: int = 0
    is_complete: bool = False
    content: bytearray = field(default_factory=bytearray)


class _FilePrefix(NamedTuple):
    view_name: str
    size: int
    crc32: int


class UploadFingerprint(NamedTuple):
    """What arrived of a failed request, by which its retry is recognized. It contains no pixels."""

    screening_id: str | None
    prefixes: tuple[_FilePrefix, ...]
    has_identifying_content: bool

    @property
    def is_identifying(self) -> bool:
        """Whether enough has arrived that another person's request cannot match."""
        return self.screening_id is not None or self.has_identifying_content

    def matches_request(self, screening_id: str, files: dict[str, bytes]) -> bool:
        """Returns whether the request with this id and these files can be a retry of the failed one."""
        if screening_id == self.screening_id:
            return True
        if self.screening_id is not None and not self.has_identifying_content:
            return False
        return all(zlib.crc32(files.get(name, b"")[:size]) == crc32 for name, size, crc32 in self.prefixes)


class ScreeningUpload:
    """The form of one request. File names and content types are ignored.

    Args:
      view_names: the fields that hold scans.
      keep_files: if False, only the fingerprint is computed, which needs no memory for the scans.
    """

    def __init__(self, view_names: tuple[str, ...], *, keep_files: bool) -> None:
        self._view_names = view_names
        self._keep_files = keep_files
        self._parts: dict[str, _Part] = {}
        self._part_name = ""
        self._header_name = b""
        self._header_value = b""
        self._disposition = b""
        self._is_complete = False

    async def read_form(self, request: Request) -> None:
        """Reads the body of `request`.

        Raises:
          HTTPException: with status 415, 400 or 422 if it is not a form, is malformed, or has an invalid field.
        """
        media_type, options = parse_options_header(request.headers.get("content-type", ""))
        if media_type.lower() != b"multipart/form-data":
            view_list = ", ".join(self._view_names)
            raise HTTPException(415, f"send multipart/form-data, with a file for each of: {view_list}")
        if not options.get(b"boundary"):
            raise HTTPException(400, "the multipart Content-Type header has no boundary")
        try:
            parser = self._create_parser(options[b"boundary"])
            async for chunk in request.stream():
                parser.write(chunk)
        except FormParserError as error:
            raise HTTPException(400, f"the multipart form is malformed: {error}") from None
        if not self._is_complete:
            raise HTTPException(400, "the multipart form is cut off: its closing boundary is missing")
        if self.screening_id and not re.fullmatch(ID_PATTERN, self.screening_id):
            raise HTTPException(
                422, "id must have at most 128 letters, digits or ._:+@=- and start with a letter or digit"
            )

    @property
    def screening_id(self) -> str | None:
        """The field `id`, if it has arrived. Some generated clients send an empty field for null."""
        part = self._parts.get(_ID_FIELD)
        return part.content.decode(errors="replace") if part and part.is_complete and part.content else None

    def pop_files(self) -> dict[str, bytes]:
        """Returns the content of each view that was sent, by view name, and releases its buffer."""
        files = {name: bytes(self._parts[name].content) for name in self._view_names if name in self._parts}
        for name in files:
            self._parts[name].content.clear()
        return files

    def get_fingerprint(self) -> UploadFingerprint:
        """Describes the bytes that have arrived, also if `read_form` has failed."""
        file_parts = {name: part for name, part in self._parts.items() if name != _ID_FIELD and part.size}
        return UploadFingerprint(
            screening_id=self.screening_id,
            prefixes=tuple(_FilePrefix(name, part.size, part.crc32) for name, part in file_parts.items()),
            has_identifying_content=any(
                part.is_complete or part.size >= _MIN_IDENTIFYING_BYTES for part in file_parts.values()
            ),
        )

    def _create_parser(self, boundary: bytes) -> MultipartParser:
        return MultipartParser(
            boundary,
            {
                "on_header_field": self._append_header_name,
                "on_header_value": self._append_header_value,
                "on_header_end": self._finish_header,
                "on_headers_finished": self._start_part,
                "on_part_data": self._append_part_data,
                "on_part_end": self._finish_part,
                "on_end": self._finish_form,
            },
        )

    def _append_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def _append_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

    def _finish_header(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = self._header_value
        self._header_name = self._header_value = b""

    def _start_part(self) -> None:
        _, options = parse_options_header(self._disposition)
        self._disposition = b""
        if b"name" not in options:
            raise HTTPException(400, "a part of the multipart form has no name in its Content-Disposition header")
        name = options[b"name"].decode(errors="replace")
        if name not in (*self._view_names, _ID_FIELD):
            view_list = ", ".join(self._view_names)
            raise HTTPException(422, f"unknown field {name[:40]!r}; the fields are {view_list} and id")
        if name in self._parts:
            raise HTTPException(422, f"{name} was sent twice; send one request per person")
        if name == _ID_FIELD and b"filename" in options:
            raise HTTPException(422, "id must be text, not a file")
        self._part_name = name
        self._parts[name] = _Part()

    def _append_part_data(self, data: bytes, start: int, end: int) -> None:
        part = self._parts[self._part_name]
        chunk = memoryview(data)[start:end]
        part.size += len(chunk)
        part.crc32 = zlib.crc32(chunk, part.crc32)
        if self._part_name == _ID_FIELD:
            part.content += chunk[: _MAX_BUFFERED_ID_BYTES - len(part.content)]
        elif self._keep_files:
            part.content += chunk

    def _finish_part(self) -> None:
        self._parts[self._part_name].is_complete = True

    def _finish_form(self) -> None:
        self._is_complete = True
