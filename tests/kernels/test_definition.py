"""The schedulable form of a workload, run on the CPU against the reference."""

import random
from dataclasses import replace

import numpy as np
import pytest

from tvmtc.compat.core import te, tvm, tvm_ffi
from tvmtc.graph.readers.custom import to_custom
from tvmtc.kernels.definition import definition
from tvmtc.rewrite.adjoint import training_pass
from tvmtc.rewrite.quantize import kernel_arrays
from tvmtc.workload.activation import ACTIVATIONS
from tvmtc.workload.conv import CHANNELS_FIRST, CHANNELS_LAST, Conv
from tvmtc.workload.reference import convolve, random_inputs


def random_conv(seed, transposed=False):
    rng = random.Random(seed)
    rank, groups = 1 + seed % 3, rng.choice([1, 1, 2, 3])

    def per_axis(low, high):
        return [rng.randint(low, high) for _ in range(rank)]

    return Conv(
        batch=rng.randint(1, 2),
        in_channels=groups * rng.randint(1, 4),
        out_channels=groups * rng.randint(1, 4),
        groups=groups,
        image=per_axis(5, 8),
        window=per_axis(1, 3),
        stride=per_axis(1, 3),
        dilation=per_axis(1, 2),
        padding=list(zip(per_axis(0, 2), per_axis(0, 2), strict=True)),
        dtype=rng.choice(["float16", "float32"]),
        layout=rng.choice([CHANNELS_FIRST, CHANNELS_LAST]),
        bias=rng.random() < 0.5,
        residual=rng.random() < 0.5,
        activation=list(ACTIVATIONS)[seed % len(ACTIVATIONS)],
        slope=0.1,
        transposed=transposed,
        output_padding=per_axis(0, 3 * transposed),
    )


def run(conv, arrays):
    result = np.full(conv.tensors[conv.output], 99, conv.types[conv.output])
    tensors = [tvm.runtime.tensor(a) for a in (*kernel_arrays(conv, arrays).values(), result)]
    tvm.tirx.build(definition(conv), target={"kind": "llvm", "opt-level": 0})(*tensors)
    return tensors[-1].numpy().astype(np.float64)


def cases():
    for seed in range(9):
        for conv in (random_conv(seed), random_conv(seed + 9, transposed=True)):
            yield from (conv, training_pass(conv, "dgrad"), training_pass(conv, "wgrad"))
            yield replace(conv, dtype=("int8", "uint8")[seed % 2])
        yield replace(conv, dtype=("bfloat16", "tf32")[seed % 2])
    pointwise = Conv(batch=3, in_channels=4, out_channels=5, image=(2, 3), window=1)
    yield replace(pointwise, prologue=(False, True, True))
    yield replace(pointwise, prologue=(True, False, False), layout=CHANNELS_FIRST)
    yield replace(pointwise, out_channels=12, bias=True, shuffle=(3, 2))


@pytest.mark.parametrize("conv", list(cases()), ids=str)
def test_agrees_with_the_reference(conv):
    arrays = random_inputs(conv)
    tolerance = {"float16": 1e-3, "bfloat16": 4e-3}.get(conv.dtype, 1e-5)
    rtol, atol = (0, 0.502) if conv.quantized else (tolerance, tolerance)
    np.testing.assert_allclose(run(conv, arrays), convolve(conv, arrays), rtol=rtol, atol=atol)


def test_tf32_and_fp32_have_different_keys():
    tf32, fp32 = (definition(replace(random_conv(0), dtype=dtype)) for dtype in ("tf32", "float32"))
    assert not tvm_ffi.structural_equal(tf32, fp32)


def test_fp16_is_summed_in_fp32():
    conv = Conv(in_channels=4096, out_channels=1, image=(1,), window=(1,))
    ones = {"x": np.ones(conv.x_shape, "float16"), "w": np.ones(conv.w_shape, "float16")}
    assert run(conv, ones).item() == 4096  # an fp16 sum of ones stops at 2048


def test_a_custom_workload_is_evaluated_as_written():
    a, b = te.placeholder((5, 7), name="a"), te.placeholder((7,), name="b")
    k = te.reduce_axis((0, 7))
    custom = to_custom([a, b, te.compute((5,), lambda i: te.sum(a[i, k] * b[k], axis=k))])
    inputs = [np.random.default_rng(0).standard_normal(shape, "float32") for shape in ((5, 7), (7,))]
    got = custom.reference(dict(zip(custom.tensors, inputs, strict=False)))
    np.testing.assert_allclose(got, inputs[0] @ inputs[1], atol=1e-5)
