"""Several layers in a row, as one operator."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tvmtc.workload import extent
from tvmtc.workload.arrays import Arrays, random_array, rounded
from tvmtc.workload.conv import Conv
from tvmtc.workload.index import Shape
from tvmtc.workload.op import TOLERANCES, Op
from tvmtc.workload.reference import convolve

CONSTANTS = ("w", "bias")
PRECEDING, AVERAGING = "preceding layer", "preceding mean and layer"


@dataclass(frozen=True)
class Block(Op):
    """Each layer reads the result of the one before it, rounded to their type as it would be in memory.

    A depthwise layer, which needs no tensor cores, reads it unrounded.
    x is the first layer's, and y and any residual are the last one's. w is flat, and holds each layer's weights and
    then its bias, so that one packing can arrange them all.
    """

    layers: tuple[Conv, ...]
    mean: int = 0  # x has so many pixels in each sample, and the first layer, a fully connected one, reads their mean

    def __post_init__(self) -> None:
        if len(self.layers) < 2 or not all(map(self.follows, self.layers, self.layers[1:])):
            raise ValueError("the layers of a block must be plain float ones, each of which reads the one before it")
        if self.mean < 0 or (self.mean and self.layers[0].kind != "dense"):
            raise ValueError("only a fully connected layer reads the mean of some pixels")

    @staticmethod
    def follows(first: Conv, second: Conv) -> bool:
        """Whether they can be neighbours in a block."""
        plain = not any(x.training or x.quantized or x.neighbour for x in (first, second)) and not first.residual
        fits = first.out_channels == second.in_channels and math.prod(first.y_shape) == math.prod(second.x_shape)
        return plain and fits and first.dtype == second.dtype

    def varied(self, **changes: Any) -> "Block":
        """With other fields in each layer."""
        return Block(tuple(replace(layer, **changes) for layer in self.layers), self.mean)

    @property
    def kind(self) -> str:
        return "block"

    @property
    def dtype(self) -> str:
        return self.layers[0].dtype

    @property
    def flop(self) -> int:
        return sum(layer.flop for layer in self.layers)

    @property
    def neighbour(self) -> str:
        return AVERAGING if self.mean else PRECEDING

    @cached_property
    def places(self) -> list[dict[str, slice]]:
        """Where each layer's constants lie in w."""
        places, end = [dict[str, slice]() for _ in self.layers], 0
        for layer, own in zip(self.layers, places, strict=True):
            for name in filter(layer.tensors.__contains__, CONSTANTS):
                own[name] = slice(end, end := end + math.prod(layer.tensors[name]))
        return places

    def constants(self, w: np.ndarray) -> list[dict[str, np.ndarray]]:
        """Views of w for each layer, by that layer's own names."""
        pairs = zip(self.layers, self.places, strict=True)
        return [{name: w[at].reshape(layer.tensors[name]) for name, at in own.items()} for layer, own in pairs]

    @property
    def tensors(self) -> dict[str, Shape]:
        last, size = self.layers[-1], max(at.stop for at in self.places[-1].values())
        residual = {"residual": last.y_shape} if last.residual else {}
        x = (self.layers[0].batch, self.mean, self.layers[0].in_channels) if self.mean else self.layers[0].x_shape
        return {"x": x, "w": (size,), **residual, "y": last.y_shape}

    @property
    def types(self) -> dict[str, str]:
        return dict.fromkeys(self.tensors, self.layers[0].types["x"])

    @cached_property
    def bare(self) -> "Block":
        return Block(tuple(layer.bare for layer in self.layers), self.mean)

    @property
    def tolerance(self) -> float:
        """Each layer rounds its result."""
        return len(self.layers) * TOLERANCES[self.dtype]

    def inputs(self, seed: int = 0) -> dict[str, np.ndarray]:
        """The weights are scaled so that each layer's sums have about unit variance."""
        arrays, rng = super().inputs(seed), np.random.default_rng([seed, 1])
        for layer, own in zip(self.layers, self.constants(arrays["w"]), strict=True):
            own["w"][...] = random_array(layer.w_shape, self.dtype, rng, layer.terms**-0.5)
        if self.mean:  # the mean of noise alone would be next to nothing
            offsets = rng.standard_normal(arrays["x"][:, :1].shape, np.float32)
            arrays["x"] = rounded(arrays["x"].astype(np.float32) + offsets, self.dtype)
        return arrays

    def reference(self, arrays: Arrays) -> np.ndarray:
        y = arrays["x"].astype(np.float64).mean(1) if self.mean else arrays["x"]
        for layer, own in zip(self.layers, self.constants(arrays["w"]), strict=True):
            x = y if layer.group_in == 1 < layer.groups else rounded(y, self.dtype)
            y = convolve(layer, {**arrays, **own, "x": x.reshape(layer.x_shape)}, "float32")
        return y

    def __str__(self) -> str:
        return f"mean of {self.mean}, then " * bool(self.mean) + ", then ".join(map(str, self.layers))

    def to_json(self) -> dict[str, Any]:
        return {"block": [layer.to_json() for layer in self.layers]} | (
            {"mean": extent.encoded(self.mean)} if self.mean else {}
        )

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Block":
        return cls(tuple(map(Conv.from_json, data["block"])), extent.plain(data.get("mean", 0)))
