"""The kernels that formulas become, against NumPy."""

import re

import numpy as np
import pytest

from tests.exporting.formulas import FORMULAS, RANGED, ROUTINES, predicted, step_of
from tvmtc.compat.core import tvm
from tvmtc.kernels.definition import definition
from tvmtc.tuning.builder.compile import build
from tvmtc.workload.cards import CARDS

STEP = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 1e-5, "float64": 1e-13}


@pytest.fixture(scope="module")
def call(worker_in, device):
    return worker_in("tests.exporting.formulas", device)


FARTHEST = [(name, -1) for name in ("colours last", "mean over many warps", "softmax", "softmax across rows", "argmax")]
VARYING = [*((f"ranged {name}", 0) for name in RANGED if name != "max pool"), ("ranged softmax", -1)]


@pytest.mark.parametrize(("name", "setting"), [*((name, 0) for name in FORMULAS), *FARTHEST, *VARYING])
def test_a_kernel_computes_its_formula(call, name, setting):
    got, want, intact = call("run", name, setting)
    rtol = STEP.get(step_of(name).kernel.dtype, 0)
    np.testing.assert_allclose(got, want, rtol=rtol, atol=min(1e-5, rtol) * np.abs(want).max())
    assert intact and len(np.unique(want)) > 5


@pytest.mark.parametrize("name", ["padded and joined", "group norm", "gather", "transposed", "ranged joined levels"])
def test_positions_in_64_bits(call, name, tmp_path):
    got, want, intact = call("run_in_64_bits", name, str(tmp_path))
    np.testing.assert_allclose(got, want, rtol=STEP.get(step_of(name).kernel.dtype, 0), atol=1e-5 * np.abs(want).max())
    assert intact and any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ROUTINES)
def test_a_routine_takes_a_range(call, name):
    for got, want in call("run_routine", name):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("name", "loads", "stores"), [("max pool", 9, 1), ("colours last", 6, 3)])
def test_large_tensors_move_in_whole_vectors_after_the_wait(name, loads, stores):
    ptx = build(predicted(step_of(name).kernel, CARDS["h100"]), CARDS["h100"]).ptx
    accesses = re.findall(r"griddepcontrol.wait|(?:ld|st)\.global\S*", ptx)
    assert accesses == ["griddepcontrol.wait", *["ld.global.v4.b32"] * loads, *["st.global.v4.b32"] * stores]


def test_a_range_keeps_whole_vectors_and_divides_by_multiplying():
    ptx = build(predicted(step_of("ranged max pool").kernel, CARDS["h100"]), CARDS["h100"]).ptx
    assert re.findall(r"(?:ld|st)\.global\S*|div\.|rem\.", ptx) == [*["ld.global.v4.b32"] * 9, "st.global.v4.b32"]


def test_the_oldest_card_compiles_them():
    assert build(predicted(step_of("padded and joined").kernel, CARDS["t4"]), CARDS["t4"]).cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize("name", ["padded and joined", "wide mean pool", "softmax", "argmax", "resize", "transposed"])
def test_the_default_rules_start_from_the_same_formula(name):
    formula = step_of(name).kernel
    arrays, dtype = formula.inputs(), formula.dtype
    tensors = [tvm.runtime.tensor(x) for x in (*arrays.values(), np.zeros(formula.size, dtype))]
    tvm.tirx.build(definition(formula), target="llvm")(*tensors)
    got, want = (x.astype("f8") for x in (tensors[-1].numpy(), formula.reference(arrays)))
    np.testing.assert_allclose(got, want, rtol=STEP.get(dtype, 0), atol=1e-5)
