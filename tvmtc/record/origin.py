"""What a run was tuned from. The run folder keeps this in origin.json, for `tvmtc export` and the Relax pass.

A model file is named, and an nn.Module is saved as one. All else that came from Python is held as data,
so that exporting a run never runs a recipe.
A folder is made to be handed on, so it holds no absolute path. The user's own state holds that, under a digest.
"""

import contextlib
import hashlib
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import msgspec

from tvmtc import paths
from tvmtc.graph.batches import settle
from tvmtc.graph.cut import WHOLE, Cut
from tvmtc.graph.model import Model, Origin
from tvmtc.record import held
from tvmtc.record.fields import read_stored
from tvmtc.workload.layer import Network

FORMAT = 3  # only a range needs more than 2
_NAME = "origin.json"


class _Stored(msgspec.Struct):
    model_paths: list[str]  # from the run folder; format 1 had an absolute one too
    batch: int | Annotated[str, msgspec.Meta(pattern=r"\A[0-9]+\.\.[0-9]+\Z")] | None
    input_shapes: tuple[str, ...]
    model_name: str = ""
    place: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{0,64}\Z")] = ""  # the digest
    cut: Cut = WHOLE


def files(network: Network, folder: Path) -> dict[str, str | bytes]:
    """What to write with the report. The folder may then move alone or with the model."""
    if (folder / _NAME).exists() and not _is_ours(folder / _NAME):
        return {}
    if not isinstance(network, Model) or network.module is not None:
        return {_NAME: json.dumps({"format": 2, "model_paths": [], "held": held.encode(network)}) + "\n"}
    origin, folder = network.origin, folder.resolve()
    most, shapes, span = settle(origin.batch, origin.input_shapes)
    if span:
        origin = replace(origin, batch=origin.batch and str(span))
    else:  # which may have been spelt as text
        origin = replace(origin, batch=most, input_shapes=shapes)
    if origin.content:
        stored = _Stored([f"traced/{origin.path.name}"], origin.batch, origin.input_shapes, origin.path.name)
        return {_NAME: _encoded(stored, origin), stored.model_paths[0]: origin.content}
    path = origin.path.parent.resolve() / origin.path.name
    place = hashlib.sha256(os.fsencode(path)).hexdigest()[:32]
    with contextlib.suppress(OSError):
        paths.write_atomically(paths.state("models") / place, os.fsencode(path))
    through_the_top = Path(os.path.expanduser("~")).parent.is_relative_to(os.path.commonpath([path, folder]))  # noqa: PTH111
    nearby = [] if through_the_top else [os.path.relpath(path, folder)]  # else this would spell out the absolute path
    stored = _Stored(nearby, origin.batch, origin.input_shapes, path.name, place, origin.cut)
    return {_NAME: _encoded(stored, origin)}


def _encoded(stored: _Stored, origin: Origin) -> str:
    return (
        json.dumps({"format": FORMAT if origin.span or origin.ranged else 2, **msgspec.to_builtins(stored)}, indent=1)
        + "\n"
    )


def _is_ours(file: Path) -> bool:
    return file.is_file() and b'"model_paths"' in file.read_bytes().replace(b"\0", b"")


def _decode(stored: dict[str, Any]) -> _Stored | Network:
    return held.decode(stored["held"]) if "held" in stored else msgspec.convert(stored, _Stored)


def recall(folder: Path) -> Origin | Network | None:
    """The file that an Origin names may be gone. Format 1 kept nothing of a recipe."""
    if not _is_ours(file := folder / _NAME):
        return None
    stored = read_stored(file, "origin", FORMAT, _decode, "delete it, and pass --model")
    if isinstance(stored, Network):
        return stored
    known = [folder / path for path in stored.model_paths]
    with contextlib.suppress(OSError):
        known.append(Path(os.fsdecode((paths.state("models") / stored.place).read_bytes())))
    lost = known[-1] if known else folder / Path(stored.model_name).name
    return Origin(next(filter(os.path.isfile, known), lost), stored.batch, stored.input_shapes, stored.cut)
