"""Name a model by its content."""

import hashlib
from pathlib import Path

from tvmtc.graph.model import Origin
from tvmtc.graph.readers.source import read

_CHUNK = 1 << 22


def digest_of(origin: Origin, data: bytes = b"") -> str:
    """The SHA-256 of its file, followed by any files of external data in the order of their names. Code has none.

    `data` is the file's content, if that is at hand.
    """
    if origin.digest or not origin.format:
        return origin.digest
    data, external = data or origin.content or read(origin.path)[1], list[Path]()
    if origin.format == "onnx" and b"location" in data:
        from tvmtc.graph.readers.onnx import file, weights

        external = weights.external_files(file.parse(data), origin.path.parent)
    digest = hashlib.sha256(data)
    for path in external:
        with path.open("rb") as stored:
            while chunk := stored.read(_CHUNK):
                digest.update(chunk)
    return digest.hexdigest()
