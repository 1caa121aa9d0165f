"""Released functions, flags and files keep working. tests/record and tests/report open the stored logs and reports."""

import json
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest

import tvmtc
from tests import surface
from tests.runs import logged_rows
from tvmtc.exporting import manifest
from tvmtc.exporting.building import calibration
from tvmtc.graph.load import load_model
from tvmtc.record import origin
from tvmtc.record.folder import RunFolder

ROOT = Path(__file__).parents[1]


def test_every_name_parameter_and_flag_is_on_record_and_none_is_gone():
    recorded, current = set(surface.RECORD.read_text().splitlines()), surface.current()
    assert sorted(recorded - current) == [], "users rely on these"
    assert sorted(current - recorded) == [], f"add these to {surface.RECORD.name}"


def unpack(name, folder):
    with tarfile.open(ROOT / f"tests/data/{name}.tar.xz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (path := folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(archive.extractfile(member).read())
    return folder


@pytest.fixture
def stored(tmp_path):
    return unpack("exported", tmp_path)


def test_a_stored_unfinished_run_gets_the_rest_of_its_budget(tvmtc, emulated, tmp_path):
    before = logged_rows(run := unpack("unfinished", tmp_path) / "run")
    done = tvmtc("tune", "model.onnx", "--fresh", "--trials", 8, "--out", "run", cwd=tmp_path, env=emulated)
    searched = [row for row in logged_rows(run) if "final" not in row]
    assert (searched[:3], len(searched)) == (before, 8)
    assert "resumed an unfinished search after 3 trials" in done.stdout


def test_a_stored_run_still_finds_its_model_and_its_scales(stored):
    found = origin.recall(stored / "run")
    assert (found.path.resolve(), found.batch) == (stored / "model.onnx", 2)
    model = load_model(found)
    assert list(calibration.recall(stored / "run", model, model.layers).nodes) == list(model.nodes)
    assert [(layer.workload["dtype"], layer.cast_basis) for layer in tvmtc.read_report(stored / "run").layers] == [
        ("int8", "calibration data")
    ]


def test_a_stored_library_still_describes_itself(stored):
    described = manifest.read(stored / "model.so")
    assert (described.target, described.quantized) == ("h100", True)
    assert [(x.name, x.shape, x.dtype) for x in described.inputs] == [("x", [2, 16, 4, 4], "float32")]
    assert [launch.source for launch in described.launches if launch.kind == "conv"] == ["predicted"]
    assert {launch.floor_us for launch in described.launches} == {None}


@pytest.fixture
def finished(tmp_path):
    return unpack("finished", tmp_path)


def test_a_finished_run_opens_reports_and_shows_its_kernels(finished):
    report = tvmtc.read_report(run := finished / "run")
    assert [(x.name, x.measured) for x in report.layers] == [
        (x, True) for x in ("stem", "expand", "shortcut", "project")
    ]
    assert b"conv_few_kernel" in tvmtc.html_report(run)
    assert tvmtc.inspect(run, "expand", "sass") == (run / "kernels/h100/tvmtc/02-expand.sass").read_text()
    assert len(tvmtc.log_best(run)) == 12  # with the pooling and the shortcut, and each with dependent launch


def test_a_library_shows_its_machine_code(finished):
    library = finished / "model.so"
    assert "HGMMA" in tvmtc.inspect(library, "project")
    assert "conv_few" in tvmtc.inspect(library) and "MMA." not in tvmtc.inspect(library, 1, "sass")
    for asked in ({"level": "cuda"}, {"strategy": "ansor"}):
        with pytest.raises(tvmtc.UserError, match="inspect the run folder"):
            tvmtc.inspect(library, **asked)


def test_a_finished_run_exports_with_its_own_kernels(tvmtc, emulated, finished):
    """Its GELU is now part of a layer."""
    old = [x.shape for x in manifest.read(finished / "model.so").launches if x.source == "tuned"]
    new = json.loads(tvmtc("export", "run", "-o", "new.so", "--json", cwd=finished, env=emulated).stdout)
    launches = [x for x in new["launches"] if x["kind"] != "other"]
    assert [(x["shape"], x["source"]) for x in launches] == [(x, "tuned") for x in (old[0], f"{old[1]}+gelu", old[2])]
    expand = RunFolder(finished / "run").read_winners()[1].candidate
    with_gelu = expand.varied(outer=replace(expand.variant.outer, activation="gelu"), dependent=True)
    assert (launches[1]["function"], new["unapplied"]) == (with_gelu.function, [])
    assert "from expand on, whose epilogues are not those that it checked" in new["notes"][-2]
    for library in ("new.so", "model.so"):
        check = ("--check", "model.onnx", "--tolerance", 2e-3, "--bench", "--runs", 1)
        assert ("floors" in tvmtc("run", library, *check, cwd=finished, env=emulated).stdout) == (library == "new.so")


def test_a_finished_run_goes_on_tuning(tvmtc, emulated, finished):
    before, old = logged_rows(run := finished / "run"), RunFolder(finished / "run").read_report().layers[1]
    tvmtc("tune", "model.onnx", "--layers", "expand", "--trials", 1, "--out", "run", cwd=finished, env=emulated)
    first = (rows := logged_rows(run))[len(before)]
    assert rows[: len(before)] == before
    assert (first["workload"], first["schedule"]) == (old.workload | {"activation": "gelu"}, old.knobs)
    assert [x.candidate.variant.outer.activation for x in RunFolder(run).read_winners()] == ["gelu"]
