"""The knobs of the excite template, and what follows from them."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tvmtc.kernels.common.sizes import cdiv, round_up
from tvmtc.kernels.template import BlockPlan, Knobs
from tvmtc.workload.block import AVERAGING, PRECEDING, Block
from tvmtc.workload.dtypes import ITEM_BYTES
from tvmtc.workload.extent import most
from tvmtc.workload.gpu import Gpu
from tvmtc.workload.index import Shape

IN_FLIGHT, AHEAD = 8, 5  # a thread's loads at a time; and those of each layer's weights that it starts with
_MOST_ROWS = 256
_LAUNCH_US, _LATENCY, _STAGE = 1.1, 700, 450  # the cycles of a load, and of adding up across a block


class Matrix:
    """A block sums its columns. Each thread takes eight of them, in every `groups`-th row."""

    def __init__(self, rows: int, columns: int, threads: int) -> None:
        self.rows, self.columns = rows, columns
        self.groups = max(1, min(most(rows), threads // (columns // 8)))
        self.loads = cdiv(rows, self.groups)


@dataclass(frozen=True)
class Shares:
    """For each block of a cluster: its rows of the first layer's transposed weights, and its columns of the second's.

    Each layer's bias is a last row.
    """

    op: Block
    split: int

    @property
    def sizes(self) -> tuple[int, int, int]:
        """A block's input channels, the hidden ones and its output channels, each padded."""
        first, second = self.op.layers
        inputs, outputs = (round_up(cdiv(x, self.split), 8) for x in (first.in_channels, second.out_channels))
        return inputs, round_up(first.out_channels, 8), outputs

    @property
    def shape(self) -> Shape:
        inputs, hidden, outputs = self.sizes
        return self.split, (inputs + 1) * hidden + (hidden + 1) * outputs

    def apply(self, w: np.ndarray) -> np.ndarray:
        (inputs, hidden, outputs), split = self.sizes, self.split
        first, second = (np.zeros(x, w.dtype) for x in ((split * inputs + 1, hidden), (hidden + 1, split * outputs)))
        for matrix, layer, own in zip((first, second), self.op.layers, self.op.constants(w), strict=True):
            matrix[: layer.in_channels, : layer.out_channels] = own["w"].reshape(layer.out_channels, -1).T
            matrix[-1, : layer.out_channels] = own.get("bias", 0)
        shares = zip(np.split(first[:-1], split), np.split(second, split, 1), strict=True)
        return np.stack([np.concatenate([rows, first[-1], columns], None) for rows, columns in shares])


class ExcitePlan(BlockPlan):
    """A cluster of `split` blocks takes some `samples`. Each has a share of the input and output channels.

    A block has so many `warps`. Only Hopper splits: its blocks exchange the first layer's sums.
    """

    template = "excite"
    cuda_cores = True
    fuses = (PRECEDING, AVERAGING)

    def __init__(self, op: Block, gpu: Gpu, knobs: Knobs) -> None:
        super().__init__(op, gpu, knobs)
        self.split, self.samples, self.threads = knobs["split"], knobs["samples"], 32 * knobs["warps"]
        self.blocks, self.pixels = cdiv(op.layers[0].batch, self.samples) * self.split, op.mean or 1
        self.inputs, self.hidden, self.outputs = self.packing().sizes
        self.x = Matrix(self.pixels, self.samples * self.inputs, self.threads)
        self.first = Matrix(self.inputs, self.hidden, self.threads)
        self.second = Matrix(op.layers[0].out_channels, self.outputs, self.threads)
        # Shared memory holds the threads' sums, a layer's input, each block's sums of the first layer, and a barrier.
        self.input_at = 4 * max(x.groups * self.samples * (x.columns + 4) for x in (self.first, self.second))
        self.input_at = max(self.input_at, 4 * self.x.groups * (self.x.columns + 4))
        self.inbox_at = self.input_at + 4 * self.samples * max(self.inputs, self.hidden)
        self.barrier_at = self.inbox_at + 4 * self.split * self.samples * self.hidden
        self.shared_bytes = self.barrier_at + 8

    @classmethod
    def declines(cls, op: Block, gpu: Gpu) -> str | None:
        if len(op.layers) > 2 or any(x.kind != "dense" or x.residual for x in op.layers):
            return "it takes two fully connected layers with no residual"
        if ITEM_BYTES[op.dtype] != 2 or op.layers[0].in_channels % 8 or gpu.sm < 80:
            return "it reads 8 channels of 16 bits at a time, on sm_80 and later"
        if most(op.layers[0].batch) > _MOST_ROWS and not op.mean:
            return "so many rows belong on the tensor cores"
        return super().declines(op, gpu)

    @classmethod
    def settings(cls, op: Block, gpu: Gpu) -> Iterator[Knobs]:
        choices = {
            "split": range(1, 9) if gpu.hopper else [1],
            "samples": [count for count in (1, 2, 4) if count <= op.layers[0].batch],
            "warps": (4, 8, 16),
        }
        plans = (cls(op, gpu, dict(zip(choices, x, strict=True))) for x in itertools.product(*choices.values()))
        return (plan.knobs for plan in sorted((x for x in plans if not x.objection()), key=cls.estimate_us))

    def objection(self) -> str | None:
        if self.split > (8 if self.gpu.hopper else 1):
            return "only Hopper has clusters, of up to 8 blocks"
        if max(self.x.columns, self.hidden, self.outputs) > 8 * self.threads or self.threads > 512:
            return "each of up to 512 threads takes 8 channels"
        if self.shared_bytes > self.gpu.shared_bytes:
            return f"needs {self.shared_bytes} B of shared memory"
        return None

    def packing(self) -> Shares:
        return Shares(self.given, self.split)

    def estimate_us(self) -> float:
        """A chain of waits, and the traffic: every cluster reads all the weights."""
        op, gpu, clock = self.given, self.gpu, 1e3 * self.gpu.clock_ghz
        sms = gpu.sms if self.split <= 2 else int(0.8 * gpu.sms)  # a cluster must fit one group of SMs
        blocks, resident = cdiv(self.blocks, sms), 512 // self.threads
        weights = self.packing().shape[1]
        sectors = 2 * self.inputs + 16 * (self.inputs % 16 > 0 and self.split > 1)  # bytes, with those cut in two
        size = self.samples * self.pixels * sectors + 2 * weights
        later = (max(0, x.loads - AHEAD) for x in (self.first, self.second))
        trips = sum(cdiv(loads, IN_FLIGHT) for loads in (self.x.loads, *later))
        chain = cdiv(blocks, resident) * (trips * _LATENCY + (3 + (self.split > 1)) * _STAGE * (1 + self.samples) / 2)
        issue = blocks * (weights * (1.3 + 1.2 * self.samples) + 2.4 * self.pixels * self.x.columns) / 100
        traffic = max(blocks * size / 48, self.blocks * size / 18 / gpu.sms, gpu.memory_us(op) * clock)
        return _LAUNCH_US + (max(chain, traffic) + 0.5 * (min(chain, traffic) + issue)) / clock
