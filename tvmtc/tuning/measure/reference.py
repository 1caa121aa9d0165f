"""Launch the naive kernels of reference.cu."""

import math
from collections.abc import Mapping
from ctypes import c_double, c_float, c_longlong, c_uint64
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tvmtc.rewrite.adjoint import adjoint_weights, as_forward
from tvmtc.toolchain import driver
from tvmtc.tuning.measure import device
from tvmtc.tuning.measure.device import Buffer
from tvmtc.workload.arrays import Arrays
from tvmtc.workload.conv import CHANNELS_FIRST, SUM, Conv
from tvmtc.workload.dtypes import ENDS, FP8, INTEGERS
from tvmtc.workload.expression import Expr
from tvmtc.workload.reference import shuffled, sum_factors, with_one_input

_KERNELS = Path(__file__).with_name("reference.cu").read_text()
_ELEMENTS = {"float16": "__half", "bfloat16": "bfloat16", "int8": "signed char", "uint8": "unsigned char"}
_ELEMENTS |= {"int32": "int", FP8: "e4m3"}
_THREADS = 1 << 20  # that a weight gradient should have, however few the weights


_NUMBERS = {
    "x_zero": 0,
    "residual_scale": 1,
    "residual_zero": 0,
    "sum_scale": 0,
    "sum_zero": 0,
    "y_scale": 1,
    "y_zero": 0,
}
_C = {"add": "{} + {}", "subtract": "{} - {}", "multiply": "{} * {}", "divide": "{} / {}", "where": "{} ? {} : {}"}
_C |= {"less": "{} < {}", "less_equal": "{} <= {}", "equal": "{} == {}", "abs": "fabs({})", "power": "pow({}, {})"}
_C |= {"maximum": "fmax({}, {})", "minimum": "fmin({}, {})", "binade": "exp2(floor(log2(fabs({}))))"}
_C_CASTS = {"bool": "{} != 0.", "float16": "(float)(__half)(float){}", "int32": "trunc({})", "int64": "trunc({})"}


def _in_c(formula: Expr) -> str:
    """Statements that return its value, in double precision."""
    statements: list[str] = []

    def emit(node: Expr, *operands: str) -> str:
        if node.op == "number":
            text = f"__longlong_as_double({np.float64(node.data[0]).view(np.uint64):#x}ULL)"
        elif node.op == "symbol":
            text = "sum" if node == SUM else "residual"
        elif node.op == "cast":
            text = _C_CASTS.get(node.data[0], "{}").format(*operands)
        else:
            text = _C[node.op].format(*operands) if node.op in _C else f"{node.op}({', '.join(operands)})"
        statements.append(f"const double v{len(statements)} = {text};")
        return f"v{len(statements) - 1}"

    result = formula.fold(emit)
    return " ".join([*statements, f"return {result};"])


def _launch(kernel: str, dtype: str, items: int, *arguments: Any, epilogue: Expr = SUM) -> None:
    macros = {kernel.upper(): "", "ELEMENT": _ELEMENTS.get(dtype, "float"), "EPILOGUE": _in_c(epilogue)}
    macros["SUM"] = "int" if dtype in INTEGERS else "float"
    head = "".join(f"#define {name} {value}\n" for name, value in macros.items())
    device.launch(head + _KERNELS, kernel, items, *arguments)


class Expected:
    """The right result in fp32, on the GPU, for a tensor of some type."""

    def __init__(self, values: Buffer, dtype: str) -> None:
        self.values, self._dtype, self._worst = values, dtype, Buffer((1,), "float32")

    def error(self, address: int, scale: float) -> float:
        """Of the tensor at `address`, as `compare` defines it."""
        _clear(self._worst)
        count = math.prod(self.values.shape)
        arguments = (c_uint64(address), c_uint64(self.values.address), c_longlong(count), c_float(scale))
        _launch("compare", self._dtype, count, *arguments, c_uint64(self._worst.address))
        return float(self._worst.read()[0])


class Reference(Expected):
    """A layer's, which naive kernels compute. `buffers` holds those of `arrays` that the layer's kernels take."""

    def __init__(self, conv: Conv, arrays: Arrays, buffers: Mapping[str, Buffer]) -> None:
        shape = replace(conv, pool=(), shuffle=()).tensors[conv.output]
        super().__init__(Buffer(shape, "float32"), conv.types[conv.output])
        self._epilogue = conv.epilogue
        if conv.shortcut or conv.prologue:
            conv, arrays = with_one_input(conv, arrays)
            buffers = {**buffers, "x": Buffer.holding(arrays["x"])}
        whole = replace(conv, pool=(), shuffle=())
        self._count = math.prod(self.values.shape)
        if conv.direction == "wgrad":
            self._weight_gradient(conv, buffers)
        else:
            self._convolve(whole, arrays, buffers)
        if conv.pool:
            self._pool(conv)
        if conv.shuffle:
            self.values = Buffer.holding(np.ascontiguousarray(shuffled(conv, self.values.read())))

    def _pool(self, conv: Conv) -> None:
        window, stride, before, after = zip(*conv.pool, strict=True)
        padding = tuple(zip(before, after, strict=True))
        sizes = replace(conv, image=conv.out_image, window=window, stride=stride, padding=padding, dilation=(), pool=())
        whole, self.values, self._count = self.values, Buffer(conv.y_shape, "float32"), math.prod(conv.y_shape)
        addresses = (c_uint64(whole.address), c_uint64(self.values.address))
        _launch("max_pool", "float32", self._count, _geometry(sizes), *addresses)
        device.synchronize()

    def _convolve(self, conv: Conv, arrays: Arrays, buffers: Mapping[str, Buffer]) -> None:
        layer, w = as_forward(conv), adjoint_weights(conv, arrays["w"]) if conv.direction == "dgrad" else arrays["w"]
        arrays = {name: x for name, x in arrays.items() if not conv.sums or name in ("bias", "x_zero", "w_zero")}
        channels = np.zeros((layer.out_channels, 3))
        channels[:, 0], channels[:, 2] = arrays.get("bias", 0), arrays.get("w_zero", 0)
        channels[:, 1] = np.multiply(arrays.get("x_scale", 1), arrays.get("w_scale", 1), dtype=np.float64)
        if conv.rounded:
            channels[:, 1] = sum_factors(conv, arrays)
        numbers = [float(arrays.get(name, default)) for name, default in _NUMBERS.items()]
        numbers += ENDS.get(conv.types[conv.output], (-math.inf, math.inf))
        first, *_ = buffers.values()
        tensors = (first, Buffer.holding(np.moveaxis(w, 0, -1)), Buffer.holding(channels), buffers.get("residual"))
        x, weights, by_channel, residual, y = (c_uint64(t.address if t else 0) for t in (*tensors, self.values))
        scalars = (c_double * len(numbers))(*numbers)
        _launch("convolve", conv.dtype, self._count, _geometry(layer), scalars, x, weights, by_channel, y)
        run = math.prod(layer.out_image) if layer.layout == CHANNELS_FIRST else 1
        sizes = map(c_longlong, (self._count, run, layer.out_channels))
        _launch("finish", conv.dtype, self._count, *sizes, scalars, by_channel, residual, y, epilogue=self._epilogue)
        device.synchronize()

    def _weight_gradient(self, conv: Conv, buffers: Mapping[str, Buffer]) -> None:
        shares = max(1, min(_THREADS // self._count, conv.pixels // conv.out_image[-1] // 8))
        _clear(self.values)
        addresses = [c_uint64(buffer.address) for buffer in (buffers["x"], buffers["dy"], self.values)]
        _launch("weight_gradient", conv.dtype, self._count * shares, _geometry(conv), c_longlong(shares), *addresses)
        device.synchronize()


def _geometry(conv: Conv) -> Any:
    axes = zip(conv.image, conv.out_image, conv.window, conv.stride, conv.padding, conv.dilation, strict=True)
    numbers = [1, 1, 1, 1, 0, 1] * (3 - conv.rank)
    for size, outputs, window, stride, (before, _), dilation in axes:
        numbers += [size, outputs, window, stride, before, dilation]
    numbers += [conv.batch, conv.in_channels, conv.out_channels, conv.groups]
    numbers += [conv.layout == CHANNELS_FIRST, conv.transposed]
    return (c_longlong * len(numbers))(*numbers)


def _clear(buffer: Buffer) -> None:
    driver.call("cuMemsetD8Async", buffer.address, 0, buffer.bytes, device.stream())
