"""Default settings give a right result, or say where it went wrong."""

import runpy

import numpy as np
import pytest

from tests.exporting.models import real_model, tiny_resnet, write_onnx
from tests.graph import on_cpu
from tests.graph.builders import node
from tvmtc.errors import UserError
from tvmtc.exporting import feeds, reference
from tvmtc.exporting.building.accuracy import Accuracy
from tvmtc.exporting.building.source import Source
from tvmtc.exporting.manifest import TensorSpec
from tvmtc.graph.load import load
from tvmtc.graph.plan import plan
from tvmtc.rewrite.cast import cast
from tvmtc.rewrite.layout import relayout
from tvmtc.rewrite.variant import Variant
from tvmtc.workload.cards import CARDS


def exported(path, card="h100", tolerance=None, seed=1):
    """The types that are not fp16, the notes, and the error against the file's own runtime."""
    source = Source(load(path), None, (), Accuracy.of(None, tolerance))
    layers = source.types(lambda layer: "", CARDS[card]).items()
    convs = {name: relayout(cast(x.workload, dtype), "channels-last") for x, (dtype, _) in layers for name in x.nodes}
    steps = plan(source.model, {name: Variant(conv) for name, conv in convs.items()})
    inputs = feeds.noise(
        [TensorSpec(name=x.name, shape=list(x.shape), dtype=x.buffer.dtype) for x in steps.inputs], seed
    )
    with np.errstate(all="ignore"):
        found = reference.check(on_cpu.run(steps, inputs), path, inputs, copies=1, quantized=False)
    return (
        sorted(conv.dtype for conv in convs.values() if conv.dtype != "float16"),
        " ".join(source.notes),
        max(x.error for x in found),
    )


@pytest.mark.parametrize(
    ("case", "card", "types"),
    [
        ("activations_overflow", "h100", ["bfloat16"] * 2),
        ("activations_overflow", "t4", ["float32"] * 2),
        ("weights_underflow", "rtx3090", ["bfloat16"] * 2),
        ("activations_underflow", "h100", ["bfloat16"] * 2),
        ("rounding_before_norm", "h100", ["tf32"]),
    ],
)
def test_the_fewest_layers_are_widened(shared, tmp_path, case, card, types):
    (path := tmp_path / "m.onnx").write_bytes(runpy.run_path(str(shared / "cases/defaults.py"))[case]())
    found, notes, error = exported(path, card)
    assert found == types and notes.startswith("Widened") and error < 0.02
    assert not exported(path, card, np.inf)[2] < 0.1


def test_a_real_model_with_steep_edges(shared, tmp_path):
    """On noise its mask is the far tail of a sigmoid, where each input is hurt by other layers: so the checked one."""
    types, _, error = exported(real_model(shared, "selfie_segmentation_fp16.tflite", tmp_path)[0], seed=0)
    assert 1 <= len(types) <= 10 and error < 0.02


def test_a_sound_model_stays_in_fp16_unless_more_is_asked_for(tmp_path):
    types, notes, _ = exported(path := tiny_resnet(tmp_path / "m.onnx"))
    assert not types and "The error of fp16 is" in notes
    assert exported(path, tolerance=1e-5)[2] < 1e-5
    with pytest.raises(UserError, match="the tolerance is nan"):
        exported(path, tolerance=np.nan)


def test_an_overflow_on_the_users_input_names_its_layer(tvmtc, device, tmp_path):
    nodes = [node("Conv", "x,w", "first"), node("Conv", "first,w", "second"), node("Relu", "second", "y")]
    write_onnx(tmp_path / "m.onnx", nodes, {"x": (1, 16, 8, 8)}, w=np.ones((16, 16, 1, 1), "f4"))
    np.savez(tmp_path / "x.npz", x=np.full((1, 16, 8, 8), 1000, "f4"))
    tvmtc("export", "m.onnx", cwd=tmp_path, env=device)
    done = tvmtc("run", "model.so", "--input", "x.npz", cwd=tmp_path, env=device, status=1)
    assert "first computed by 'second'" in done.stderr
    assert (
        "Widened second to bf16" in tvmtc("export", "m.onnx", "--calibrate", "x.npz", cwd=tmp_path, env=device).stdout
    )
    tvmtc("run", "model.so", "--input", "x.npz", "--check", "m.onnx", cwd=tmp_path, env=device)
