import json
import re
import socket

import pytest
from click.testing import CliRunner

import tvmtc as api
from tests import forks
from tests.exporting.models import write_onnx
from tests.graph.builders import node
from tvmtc.api import selftest
from tvmtc.cli.main import main
from tvmtc.kernels.catalogue import takes
from tvmtc.tuning.card_checks import LAYERS
from tvmtc.tuning.checkup import Finding
from tvmtc.workload.cards import CARDS

#: The command, with one small layer for each stage.
SMALL = """
from tvmtc.api import selftest
from tvmtc.cli.main import main
selftest.LAYERS = {"1x1": selftest.LAYERS["strided 1x1"]}
selftest._RECIPES, selftest.sample = (), lambda path: "tiny.onnx"
main()
"""


def test_it_writes_a_log_that_merges(emulated, tmp_path):
    write_onnx(tmp_path / "tiny.onnx", [node("Gemm", "x,w", "y")], {"x": (1, 32)}, w=(32, 16))
    done = forks.python("-c", SMALL, "selftest", "--time", "0.1s", "--json", cwd=tmp_path, env=emulated)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert [x["subject"] for x in result["checks"]] == ["GPU", "versions", "1x1", "tiny, batch 1", "its library"]
    text = (log := tmp_path / result["log"]).read_text()
    assert set(re.search(r"# ok      1x1: (.*), with an error", text)[1].split(", ")) == {"mma", "wgmma"}
    assert "/tmp" not in text and socket.gethostname() not in text.split()
    merged = api.log_merge(log, out=tmp_path / "all")
    assert (merged.added, merged.warnings) == (text.count('"outcome"'), []) and merged.added > 2


@pytest.fixture
def faulty(monkeypatch, tmp_path):
    def fail(*arguments):
        yield Finding("first", "ok", "")
        raise OSError(f"cannot open {tmp_path}/secret/file")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(selftest.driver, "local_gpu", lambda: CARDS["t4"])
    for stage in ("_describe", "check_kernels", "_tuned", "_network"):
        monkeypatch.setattr(selftest, stage, fail)


def test_a_stage_that_fails_is_logged_without_its_paths_and_the_others_run(faulty, tmp_path):
    for _ in range(2):
        assert CliRunner().invoke(main, ["selftest"]).exit_code == 1
        lines = (tmp_path / "tvmtc-runs/selftest-t4/t4.jsonl").read_text().splitlines()
        stages = ("GPU", "kernels", "stem", "resnet50", "network")
        assert lines[2::2] == [f"# FAILED  {stage}: OSError: cannot open file" for stage in stages]


def test_a_folder_with_other_files_is_refused(faulty, tmp_path):
    (tmp_path / "t4.jsonl").write_text("mine")
    with pytest.raises(api.UserError, match="not an empty folder"):
        api.selftest(tmp_path)
    assert (tmp_path / "t4.jsonl").read_text() == "mine"


def test_a_template_takes_each_layer():
    assert [name for name, op in LAYERS.items() if name != "channels-first" and not takes(op, CARDS["l4"])] == []


@pytest.mark.gpu
def test_this_card_passes(tmp_path):
    assert [x for x in api.selftest(tmp_path, seconds=20).findings if x.state == "FAILED"] == []
