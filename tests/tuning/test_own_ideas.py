"""A user's own space, cost model and template; and one template or one kernel of ours."""

import json
import os

import pytest

import tvmtc as api
from tests import forks
from tests.processes import ROOT
from tests.runs import SMALL, logged_rows

RECIPE = """
import tvmtc
from beside import NAME
from tests.tuning.own_ideas import CONV, Pointwise

@tvmtc.register_template
class Mine(Pointwise):
    template = NAME

    def emit(self, tensors):
        import beside
        super().emit(tensors)

    def pack(self, w):
        return super().pack(w)[::STEP]

def layers():
    return CONV
"""


def python(*arguments, cwd, env):
    env = {**env, "PYTHONPATH": os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(ROOT)]))}
    done = forks.python(*arguments, cwd=cwd, env=env)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("device", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_space_a_cost_model_and_a_template_are_measured(request, tvmtc, tmp_path, device):
    env = request.getfixturevalue("emulated") if device == "emulator" else dict(os.environ)
    shown = json.loads(python(ROOT / "tests/tuning/own_ideas.py", "compare", "{}", cwd=tmp_path, env=env))
    results = shown["layers"][0]["results"]
    assert shown["columns"][:4] == ["tvmtc", "MetaSchedule", "Ansor-style", "User-defined"]
    assert [(results[x]["measured"], results[x]["valid_trials"]) for x in ("tvmtc", "User-defined")] == [(True, 3)] * 2
    assert shown["timed"] == 3

    # This process has none of the three.
    report = api.read_report(run := tmp_path / "run")
    assert (report.layers[0].template, report.options["cost_model"]) == ("pointwise", "Threads")
    scores = {x["score"] for x in api.log_trials(run, strategy="user") if not x["final"]}
    assert len(scores) == 3 and scores <= {1, 2, 4, 8, 16, 32, 64}  # their threads
    assert "conv_user_" in api.inspect(run, strategy="user") and b"User-defined: no" in api.html_report(run)
    exported = json.loads(tvmtc("export", "run", "-o", "a.so", "--json", cwd=tmp_path).stdout)
    assert "pointwise, is not registered" in exported["unapplied"][0]


def test_without_a_gpu_a_space_is_compiled_and_then_exported_without_its_code(tvmtc, no_gpu, tmp_path):
    script = ROOT / "tests/tuning/own_ideas.py"
    python(script, "tune", '{"target": "rtx3090", "template": null}', cwd=tmp_path, env=no_gpu)
    (layer,) = api.read_report(tmp_path / "run").layers
    assert (layer.strategy, layer.tensor_cores, layer.time_us) == ("user", "no", None)
    exported = json.loads(tvmtc("export", "run", "-o", "a.so", "--json", cwd=tmp_path).stdout)
    assert not exported["unapplied"] and any(x["function"].startswith("conv_user_") for x in exported["launches"])


def test_a_recipes_template_competes_and_is_tried_again_once_mended(tvmtc, emulated, tmp_path):
    (tmp_path / "beside.py").write_text("NAME = 'mine'")

    def outcomes(step, *arguments, status=0):
        (tmp_path / "recipe.py").write_text(RECIPE.replace("STEP", str(step)))
        before = len(logged_rows(tmp_path / "run"))
        command = ("tune", "recipe.py", "--out", "run", "--timeout", "5m", "--jobs", 1, *arguments)
        tvmtc(*command, cwd=tmp_path, env=emulated, status=status)
        return [x["outcome"] for x in logged_rows(tmp_path / "run")[before:] if x["template"] == "mine"]

    one = ("--template", "mine", "--knobs", "threads=32")
    assert set(outcomes(-1, *one, status=1)) == {"wrong_answer"}
    assert set(outcomes(1, "--trials", 6, "--dependent-launch")) == {"valid"}
    rows = logged_rows(tmp_path / "run")
    assert {row["template"] for row in rows} > {"mine"}
    assert not any(row.get("dependent") for row in rows if row["template"] == "mine")


def test_knobs_run_one_kernel_again(tvmtc, emulated, tmp_path):
    def tune(*arguments):
        command = ("tune", "--conv", SMALL, "--fresh", "--timeout", "5m", "--jobs", 1, "--out", tmp_path / "run")
        return json.loads(tvmtc(*command, "--json", *arguments, cwd=tmp_path, env=emulated).stdout)

    first = tune("--template", "mma", "--knobs", "stages=2", "--trials", 2, "--seed", 5)
    assert {(row["template"], row["schedule"]["stages"]) for row in logged_rows(tmp_path / "run")} == {("mma", 2)}
    wanted = {"seed": 5, "trials": 2, "template": "mma", "knobs": {"stages": 2}, "conv": SMALL, "fresh": True}
    assert wanted.items() <= first["options"].items()
    assert str(tmp_path) not in (tmp_path / "run/report.json").read_text()
    knobs = api.log_trials(tmp_path / "run")[0]["knobs"]
    (layer,) = tune("--template", "mma", "--knobs", knobs)["layers"]
    assert (" ".join(f"{k}={v}" for k, v in layer["knobs"].items()), layer["trials"]) == (knobs, {"valid": 1})


def test_a_reports_options_repeat_its_run(tmp_path):
    first = api.tune(conv=SMALL, target="rtx3090", template="mma", knobs={"stages": 2}, fresh=True, out=tmp_path / "a")
    second = api.tune(**api.read_report(tmp_path / "a").options, out=tmp_path / "b")
    assert (second.options, second.layers[0].knobs) == (first.options, first.layers[0].knobs)
    assert (first.options["trials"], first.layers[0].knobs["stages"]) == (256, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"template": "nope"}, "unknown template 'nope'"),
        ({"template": "wgmma"}, "wgmma does not take it"),
        ({"template": "formula"}, "another kind of layer"),
        ({"template": "mma", "strategy": "ansor"}, "ansor has no templates"),
        ({"knobs": "bm=64"}, "name it with --template"),
        ({"template": "mma", "knobs": "bm=7"}, r"bm can be \d+, "),
        ({"template": "mma", "knobs": "tile=7"}, "it has no tile; its knobs are"),
        ({"template": "mma", "knobs": "bm=64,bm=32"}, "give each once"),
        ({"template": "mma", "knobs": {"bm": 6.5}}, "cannot read the knobs"),
        ({"space": "cuda"}, "give a SpaceGenerator"),
        ({"cost_model": 3}, "give a CostModel"),
        ({"strategy": "user"}, "unknown strategy"),
    ],
)
def test_refusals(tmp_path, options, message):
    with pytest.raises(api.UserError, match=message):
        api.tune(conv=SMALL, target="rtx3090", out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"template": "mine"}, "has no emit"),
        ({"template": "mma", "emit": print}, "none of tvmtc's own"),
        ({"template": "a();b", "emit": print}, "lower-case letters"),
    ],
)
def test_a_bad_template_is_refused(fields, message):
    with pytest.raises(api.UserError, match=message):
        api.register_template(type("Mine", (api.Template,), {"settings": print, **fields}))
