"""Inputs for a model, from NumPy's files, images or noise, and its outputs as a file."""

import io
import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
import numpy as np

from tvmtc.errors import UserError, brief
from tvmtc.exporting.manifest import TensorSpec
from tvmtc.paths import write_atomically
from tvmtc.precision import images
from tvmtc.precision.data import Lazy
from tvmtc.precision.images import Preprocessing
from tvmtc.text import printable
from tvmtc.workload.arrays import Arrays
from tvmtc.workload.conv import by


@dataclass(frozen=True)
class Feed:
    runs: Sequence[Arrays]  # the inputs of each
    images: Sequence[Path] = ()
    batch: int = 0  # images in a run

    def gathered(self, results: Sequence[Arrays]) -> dict[str, list[np.ndarray]]:
        """By output: one array with a row for each image, or if it has no such rows, each run's array."""
        found = {name: [each[name] for each in results] for name in results[0]}
        rows = (
            name for name, parts in found.items() if {x.shape for x in parts} == {(self.batch, *parts[0].shape[1:])}
        )
        return found | {name: [np.concatenate(found[name])[: len(self.images)]] for name in rows if self.images}


def noise(specs: Sequence[TensorSpec], seed: int = 0) -> dict[str, np.ndarray]:
    """Floats from -1 to 1, and narrow integers over their whole range. Wider ones are indices or flags: 0 or 1."""
    rng, arrays = np.random.default_rng(seed), {}
    for spec in specs:
        if "float" in spec.dtype:
            values: np.ndarray = rng.uniform(-1, 1, spec.shape)
        else:
            narrow = spec.dtype.endswith(("8", "16"))
            low, high = (np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max) if narrow else (0, 1)
            values = rng.integers(low, high, spec.shape, endpoint=True)
        arrays[spec.name] = values.astype(spec.dtype)
    return arrays


def batches(texts: Sequence[str], specs: Sequence[TensorSpec], how: Preprocessing, *, any_shape: bool = False) -> Feed:
    """Images take as many runs as they need. Without any text, it is noise."""
    if not (pictured := [text for text in texts if images.are_images(named_file(text, specs)[1])]):
        how.require_unused()
        return Feed([read(texts, specs, any_shape=any_shape) if texts else noise(specs)])
    if len(pictured) > 1:
        raise UserError("--input gives images more than once", "give one folder, and NumPy files for other inputs")
    name, path = named_file(pictured[0], specs)
    able = (x for x in specs if (x.name == name if name else images.channel_axis(tuple(x.shape)) is not None))
    spec, files = next(able, specs[0]), images.find(path)
    tensors = images.Batches(files, how, tuple(spec.shape), spec.dtype, f"the input '{printable(spec.name)}'")
    others = read([text for text in texts if text not in pictured], [x for x in specs if x is not spec])
    runs = Lazy[Arrays](len(tensors), lambda at: {x.name: tensors[at] if x is spec else others[x.name] for x in specs})
    return Feed(runs, files, tensors.batch)


def read(texts: Sequence[str], specs: Sequence[TensorSpec], *, any_shape: bool = False) -> dict[str, np.ndarray]:
    """Each text is NAME=FILE, a .npz file that names its arrays, or a file for the first input that has none.

    With `any_shape`, it is left to the model to check the shapes.
    """
    known, arrays, unnamed = {spec.name: spec for spec in specs}, {}, list[np.ndarray]()
    listed = ", ".join(f"{printable(spec.name)} ({by(spec.shape)} {spec.dtype})" for spec in specs)
    for text in texts:
        name, file = named_file(text, specs)
        found = _arrays(file, listed)
        if len(found) == 1 and not name and not set(found) <= set(known):
            unnamed += found.values()
            continue
        for key, array in ({name: found[min(found)]} if name and len(found) == 1 else found).items():
            if key not in known or key in arrays:
                raise UserError(f"--input gives '{printable(key)}', which is unknown or given twice", f"give {listed}")
            arrays[key] = array
    if len(unnamed) != len(open_names := [name for name in known if name not in arrays]):
        raise UserError(f"the model has {len(known)} input(s), and got {len(arrays) + len(unnamed)}", f"give {listed}")
    arrays |= zip(open_names, unnamed, strict=True)
    if any_shape:
        specs = [replace(x, shape=[*[1] * (arrays[x.name].ndim < len(x.shape)), *arrays[x.name].shape]) for x in specs]
    return {spec.name: _fitted(arrays[spec.name], spec) for spec in specs}


def named_file(text: str, specs: Sequence[TensorSpec]) -> tuple[str, Path]:
    """The two parts of NAME=FILE. The name is empty if there is none."""
    names = [] if os.path.exists(text) else [x.name for x in specs if text.startswith(f"{x.name}=")]  # noqa: PTH110
    name = max(names, key=len, default="")
    return name, Path(os.path.expanduser(text.removeprefix(f"{name}=")))  # noqa: PTH111


def _arrays(path: Path, listed: str) -> dict[str, np.ndarray]:
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on an overlong name)
        raise UserError(f"there is no file {printable(str(path))}", f"give FILE or NAME=FILE for {listed}")
    try:
        found = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(found, np.ndarray):
            return {"": found}
        with found:
            return {name: np.asarray(found[name]) for name in found.files}
    except (ValueError, EOFError, MemoryError, OverflowError, zipfile.BadZipFile, zlib.error) as error:
        cause = "" if "pickle" in str(error) else f" ({brief(error, 80)})"
        raise UserError(f"{path} is not a whole NumPy file of numbers{cause}", "write it with numpy.save") from None


def _fitted(array: np.ndarray, spec: TensorSpec) -> np.ndarray:
    """A batch axis of 1 may be left out, and the type may differ where the values survive the change."""
    label = f"the input '{printable(spec.name)}'"
    if spec.shape not in (list(array.shape), [1, *array.shape]):
        raise UserError(f"{label} is {by(array.shape) or 'a scalar'}", f"give {by(spec.shape)}, as it was exported")
    if array.dtype.kind not in "biuf":
        raise UserError(f"{label} holds {array.dtype}", f"give {spec.dtype}")
    with np.errstate(all="ignore"):
        fitted = np.array(array, spec.dtype, order="C")
    before, after = (np.isfinite(x) if "float" in spec.dtype else x for x in (array, fitted))
    if not np.array_equal(before, after):
        raise UserError(
            f"{label} has values that {spec.dtype} cannot hold", "scale or quantize it as the model expects"
        )
    return fitted.reshape(spec.shape)


def require_output_name(path: Path, outputs: int, read: Sequence[Path] = ()) -> None:
    """`read` are the files that the same command reads."""
    if path.exists() and any(file.exists() and path.samefile(file) for file in read):
        raise UserError(f"{path} is an input of this command, and would be lost", "give -o another name")
    if path.suffix not in (".npz", ".npy")[: 1 + (outputs == 1)]:
        raise UserError(
            f"cannot write {outputs} output(s) to {path}", "give a .npz file, or a .npy file for one output"
        )


def write(path: Path, outputs: Mapping[str, Sequence[np.ndarray]]) -> None:
    """An output with an array for each run is saved as NAME/0, NAME/1 and so on."""
    arrays = {
        f"{name}/{at}" if len(each) > 1 else name: x for name, each in outputs.items() for at, x in enumerate(each)
    }
    require_output_name(path, len(arrays))
    content = io.BytesIO()
    if path.suffix == ".npy":
        np.save(content, next(iter(arrays.values())))
    else:
        with zipfile.ZipFile(content, "w") as archive:  # numpy.savez cannot take every name
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
    write_atomically(path, content.getvalue())
