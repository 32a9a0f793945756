"""One compiled kernel as one file. Version 1 of this format stays readable; docs/deployment.md describes it."""

from __future__ import annotations

import hashlib
import json
import struct
from dataclasses import dataclass

FORMAT_VERSION = 1

_MAGIC = b"DGKERNEL"
_HEADER = struct.Struct("<8sII32s")  # Magic, format version, size of the description, key.
_BODY_OFFSET = _HEADER.size + hashlib.sha256().digest_size


class UnreadableEntryError(ValueError):
    """The bytes are not an intact entry. To a look-up this is a miss."""


@dataclass(frozen=True)
class Entry:
    key: str
    name: str
    toolchain: str
    log: str  # The compiler's output, with ptxas's report of registers and spills.
    cubin: bytes

    def to_bytes(self) -> bytes:
        description = json.dumps({"name": self.name, "toolchain": self.toolchain, "log": self.log}).encode()
        header = _HEADER.pack(_MAGIC, FORMAT_VERSION, len(description), bytes.fromhex(self.key))
        body = description + self.cubin
        return header + hashlib.sha256(header + body).digest() + body

    @classmethod
    def from_bytes(cls, data: bytes, expected_key: str) -> Entry:
        if len(data) < _BODY_OFFSET:
            raise UnreadableEntryError(f"only {len(data)} bytes long")
        magic, version, description_size, key = _HEADER.unpack_from(data)
        if magic != _MAGIC:
            raise UnreadableEntryError("not a kernel entry")
        if version != FORMAT_VERSION:
            raise UnreadableEntryError(f"format version {version}, but this library reads {FORMAT_VERSION}")
        header, checksum, body = data[: _HEADER.size], data[_HEADER.size : _BODY_OFFSET], data[_BODY_OFFSET:]
        if hashlib.sha256(header + body).digest() != checksum:
            raise UnreadableEntryError("wrong checksum")
        if key.hex() != expected_key:
            raise UnreadableEntryError("holds another kernel than its name says")
        try:
            description = json.loads(body[:description_size])
            name, toolchain, log = (str(description[field]) for field in ("name", "toolchain", "log"))
        except (ValueError, KeyError, TypeError) as error:
            raise UnreadableEntryError("malformed description") from error
        return cls(expected_key, name, toolchain, log, body[description_size:])
