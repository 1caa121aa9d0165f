"""Each workaround for the default rules, beside the failure that calls for it. When TVM stops failing, it can go."""

import json
import subprocess
import sys

import pytest

from tvmtc.compat import lowering
from tvmtc.compat.core import tvm, tvm_ffi
from tvmtc.compat.cost_model import RememberedFeatures
from tvmtc.compat.meta_schedule import ms, trace_to_json, tune_context
from tvmtc.kernels.default_rules.sketches import sketches_for
from tvmtc.kernels.definition import definition
from tvmtc.toolchain.nvrtc import CompileError, compile_cuda
from tvmtc.workload.cards import CARDS
from tvmtc.workload.conv import CHANNELS_FIRST, Conv

GPU = CARDS["h100"]
POINTWISE = Conv(in_channels=64, out_channels=64, image=(56,), window=1)


def scheduled(conv, strategy, decisions):
    sketches = sketches_for(definition(conv), strategy, GPU)
    return sketches.finish(sketches.screen.write(sketches.traces[0], decisions))


def source_of(schedule):
    return lowering.cuda_source(lowering.lower(schedule.mod, GPU, scheduled=True))


FRESH_PROCESS = """
import sys
from tvmtc.compat.core import tvm
from tvmtc.compat.meta_schedule import load_intrinsics, tune_context

tune_context(num_threads=1)
load_intrinsics()
registry, name = tvm.s_tir.TensorIntrin, "wmma_sync_16x16x16_f16f16f32_trans"
assert "tvm.s_tir.tensor_intrin" not in sys.modules
assert registry.get("wmma_fill_16x16x16_s32", allow_missing=True) is None
registry.register(name, registry.get(name).desc, registry.get(name).impl)  # as importing TVM's own file would
"""


def test_only_the_needed_intrinsics_are_defined():
    done = subprocess.run([sys.executable, "-c", FRESH_PROCESS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


IMPORTING = """
import sys, tvm_ffi
errors = []
tvm_ffi.core._WITH_APPEND_BACKTRACE = lambda error, _: errors.append(error) or error
import {}, tvm
print([tvm.ir.Op.get(name).get_attr("TScriptPrinterName") for name in sorted(tvm.ir.Op.list_op_names())])
print(sorted(name for name in sys.modules if name.startswith("tvm.backend")))
print(len(errors))
"""


def test_importing_makes_no_error_and_loads_all_that_tvm_does():
    script = "import sys; sys.modules['torch'] = None" + IMPORTING
    (*plain, errors), (*ours, none) = (
        subprocess.check_output([sys.executable, "-c", script.format(module)], text=True).splitlines()
        for module in ("tvm", "tvmtc.compat.core")
    )
    assert (ours, none) == (plain, "0")
    assert int(errors) > 100


def test_reading_a_trace_keeps_the_gil():
    assert not tvm_ffi._ffi_api.ArrayGetItem.release_gil
    assert tvm.s_tir.schedule._ffi_api.TraceApplyToSchedule.release_gil


def test_a_trace_becomes_plain_data():
    trace = sketches_for(definition(POINTWISE), "ansor", GPU).traces[0]
    with pytest.raises(TypeError):
        json.dumps(trace.as_json())
    assert json.loads(json.dumps(trace_to_json(trace))) == trace_to_json(trace)


def test_remembered_features_are_those_of_tvm():
    sketches = sketches_for(definition(POINTWISE), "ansor", GPU)
    first, second = (ms.MeasureCandidate(schedule, []) for schedule in sketches.sample(2))
    context = tune_context(mod=sketches.module, target=lowering.target_for(GPU), num_threads=1)
    extractor = RememberedFeatures()
    (earlier,) = extractor.extract_from(context, [first])
    ours = extractor.extract_from(context, [second, first])
    defaults = ms.feature_extractor.PerStoreFeature().extract_from(context, [second, first])
    assert [each.numpy().tolist() for each in ours] == [each.numpy().tolist() for each in defaults]
    assert ours[1].same_as(earlier)


ONE = (1,) * 5
SETTINGS = {
    "wmma needs merged shared memory": (
        POINTWISE,
        "metaschedule",
        [(2, 1, 1, 1, 2), (1, 1, 2, 1, 2), (1, 1, 4), 0, 0, 0, 0],
        {"tirx.merge_static_smem": False},
        "tvm_access_ptr",
    ),
    "a one-element shared array cannot be merged": (
        Conv(in_channels=8, out_channels=1, image=(64,), window=1),
        "ansor",
        [ONE, (2, 1, 32, 1, 1), ONE, (1, 1, 1), (8, 1, 1), 0, 0, 0],
        {"tirx.merge_static_smem": True},
        "buffer_byte_offsets",
    ),
    "named vector indices break ThreadSync": (
        Conv(in_channels=64, out_channels=64, image=(56, 56), window=1, layout=CHANNELS_FIRST),
        "ansor",
        [ONE, (2, 1, 16, 1, 2), (14, 1, 2, 1, 2), (4, 1, 7, 1, 2), (1, 1, 1), (1, 1, 1), (2, 2, 16), 2, 2, 3],
        {"tirx.disable_cse_tir": False},
        "eval_vec_",
    ),
}


@pytest.mark.parametrize(("conv", "strategy", "decisions", "config", "error"), SETTINGS.values(), ids=SETTINGS)
def test_lowering_needs_its_settings(conv, strategy, decisions, config, error, monkeypatch):
    schedule = scheduled(conv, strategy, decisions)
    assert "__global__" in source_of(schedule)
    monkeypatch.setattr(lowering, "_scheduled_config", lambda module: config)
    with pytest.raises(Exception, match=error):
        source_of(schedule)


def test_eight_halves_need_their_constructors(monkeypatch):
    conv = Conv(in_channels=128, out_channels=2, groups=2, image=(17,), window=1)
    schedule = scheduled(conv, "ansor", [ONE, (1, 1, 17, 1, 1), (1, 1, 2, 1, 1), (1, 1, 1), (16, 4, 1), 1, 3, 3])
    assert compile_cuda(source_of(schedule), GPU.arch).cubin
    monkeypatch.setattr(lowering, "amend", lambda source: source)
    with pytest.raises(CompileError, match="too many arguments"):
        compile_cuda(source_of(schedule), GPU.arch)
