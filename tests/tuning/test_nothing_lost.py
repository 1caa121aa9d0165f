"""Runs that are killed, share a folder, lose a worker or fill a disk. Each mishap really happens."""

import json
import shlex
import shutil
import signal
import subprocess
import sys

import pytest

from tests import forks
from tests.processes import Command, has_loaded, until
from tests.runs import SMALL, logged_rows

TUNE = ("tune", "--conv", SMALL, "--timeout", "5m", "--fresh", "--jobs", 1, "--out", "run", "--json")


def searched(folder):
    return [row for row in logged_rows(folder) if "final" not in row]


def recorded(folder):
    (records,) = folder.glob("log/*/*/database_tuning_record.json")
    return records.read_text().splitlines()


def held_after_one(emulated, folder):
    """An environment with an empty cache, in which a second kernel is linked only once the file `go` is there."""
    (folder / "ld").write_text(f"""#!/bin/sh
        if echo "$@" | grep -q -e --defsym && ! mkdir {folder}/linked 2>/dev/null; then
            until [ -e {folder}/go ]; do kill -0 $PPID || exit 1; sleep 0.05; done
        fi
        exec {shutil.which("ld")} "$@"
    """)
    (folder / "ld").chmod(0o755)
    return {**emulated, "PATH": f"{folder}:{emulated['PATH']}", "TVMTC_CACHE": str(folder / "cache")}


@pytest.mark.parametrize(("strategy", "trials"), [("tvmtc", 8), ("ansor", 3)])
def test_after_kill_9_the_same_command_finishes_the_budget(tvmtc, emulated, tmp_path, strategy, trials):
    command, folder = (*TUNE, "--strategy", strategy, "--trials", trials), tmp_path / "run"
    with Command(*command, cwd=tmp_path, env=held_after_one(emulated, tmp_path)) as run:
        until(lambda: any(log.stat().st_size for log in folder.glob("log/*/*/trials.jsonl")))
        run.process.send_signal(signal.SIGSTOP)
        assert "another run is using run" in tvmtc(*command, cwd=tmp_path, env=emulated, status=1).stderr
        assert len(run.kill()) == 2
    before = searched(folder)
    assert len(before) < trials

    report = json.loads(tvmtc(*command, cwd=tmp_path, env=emulated).stdout)
    after = searched(folder)
    assert after[: len(before)] == before
    assert len({json.dumps(row["schedule"]) for row in after}) == len(after) == trials
    assert [row["seconds"] for row in after] == sorted(row["seconds"] for row in after)
    assert sum(report["layers"][0]["trials"].values()) == trials
    assert len(recorded(folder)) == report["layers"][0]["trials"]["valid"]
    assert f"resumed an unfinished search after {len(before)} trial" in report["notes"][0]
    assert not (folder / "unfinished.json").exists()


def test_killed_workers_cost_no_trial(emulated, tmp_path):
    env = {**emulated, "TVMTC_CACHE": str(tmp_path / "cache")}
    with Command(*TUNE, "--trials", 2, cwd=tmp_path, env=env) as run:
        until(lambda: any(has_loaded(worker, "libnvrtc.so") for worker in run.workers("compile")))
        run.workers("compile")[0].kill()
        until(lambda: run.workers("bench"))[0].kill()
        assert json.loads(run.finish()[0])["layers"][0]["trials"] == {"valid": 2}


def test_when_every_candidate_fails_the_run_stops_with_the_first_error(emulated, tmp_path):
    """The linker is broken, but not for g++. The limit is lowered, as a hundred builds would take minutes."""
    linker = f'[ "$1" = -shared ] || exec {shutil.which("ld")} "$@"\necho cannot find libfoo >&2; exit 1'
    (tmp_path / "ld").write_text(f"#!/bin/sh\n{linker}\n")
    (tmp_path / "ld").chmod(0o755)
    start = "from tvmtc.tuning.search import budget; budget._UNBUILDABLE = 2; import tvmtc.__main__"
    env = {**emulated, "PATH": f"{tmp_path}:{emulated['PATH']}", "TVMTC_CACHE": str(tmp_path / "cache")}
    done = forks.python("-c", start, *TUNE, "--trials", 500, cwd=tmp_path, env=env)
    assert done.returncode == 1
    assert "stopped early, with 0 valid, 2 build failed. The first, on " in done.stderr
    assert "cannot find libfoo\nfix: run `tvmtc doctor`" in done.stderr

    with Command(*TUNE, "--trials", 500, cwd=tmp_path, env=emulated):
        failed, _, mended, *_ = until(lambda: len(rows := searched(tmp_path / "run")) > 2 and rows)
    assert (mended["outcome"], mended["schedule"]) == ("valid", failed["schedule"])


@pytest.mark.parametrize("disk", ["run", "cache"])
def test_a_full_disk_stops_the_run_and_the_same_command_resumes(emulated, tmp_path, disk):
    """A small file system, which only this test's shell sees, is filled after the first trial."""
    if subprocess.run(f"unshare -Urm mount -t tmpfs none {tmp_path}", shell=True, capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    tune = shlex.join([sys.executable, "-m", "tvmtc", *map(str, TUNE), "--trials", "8"])
    script = f"""
        mkdir {disk} && mount -t tmpfs -o size=16m none {disk} || exit 1
        {tune} 2>first.txt & run=$!
        until [ -s run/log/h100/tvmtc/trials.jsonl ] || ! kill -0 $run; do sleep 0.02; done
        cat /dev/zero >{disk}/ballast
        touch go
        wait $run; echo status $? >>first.txt
        rm {disk}/ballast
        {tune} >second.json && cp -r run kept
    """
    env = held_after_one(emulated, tmp_path)
    subprocess.run(["unshare", "-Urm", "sh", "-c", script], cwd=tmp_path, env=env, check=True)
    first, report = (tmp_path / "first.txt").read_text(), json.loads((tmp_path / "second.json").read_text())
    assert "No space left on device" in first or "disk" in first, first
    assert ("Traceback" in first, "fix: " in first, first.endswith("status 1\n")) == (False, True, True), first
    assert report["layers"][0]["trials"] == {"valid": 8}
    assert "resumed an unfinished search" in " ".join(report["notes"])
    assert len(recorded(tmp_path / "kept")) == 8
