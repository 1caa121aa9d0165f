"""The one shape of a range at which a model's precision is checked and calibrated."""

from tvmtc.graph.bands import bands_of
from tvmtc.graph.model import Model
from tvmtc.graph.readers.input_shapes import without_signature
from tvmtc.precision.data import Archive, Data
from tvmtc.workload import extent


def example_of(model: Model, data: Data | None) -> dict[str, int]:
    """Its symbols' values: those of the data's samples where the range has them, and else small ones."""
    values = dict(bands[-1].typical) if (bands := bands_of(model.input_shapes)) else {}
    arrays = data.arrays if isinstance(data, Archive) else {}
    for x in model.graph.inputs:
        alone = list(arrays) if len(arrays) == len(model.graph.inputs) == 1 else []
        key = next(filter(arrays.__contains__, (x["name"], without_signature(x["name"]), *alone)), None)
        for size, given in zip(x.shape[:0:-1], () if key is None else arrays[key].shape[::-1], strict=False):
            for symbol in extent.symbols(size):
                values |= {symbol.name: given} if given in range(symbol.least, symbol.most + 1, symbol.step) else {}
    return values
