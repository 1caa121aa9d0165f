"""Several emulated cards: local ones, and servers behind a real tracker on loopback."""

import contextlib
import json
import os
import re

import psutil
import pytest

from tests.processes import PATIENT, Command, Serving, has_loaded, until, with_cards
from tests.runs import SMALL, logged_rows
from tvmtc.errors import UserError
from tvmtc.tuning.measure.device_pool import Lost
from tvmtc.tuning.measure.remote import channel, wire
from tvmtc.tuning.measure.remote.address import Address
from tvmtc.tuning.measure.remote.reservations import Reservations
from tvmtc.tuning.measure.remote.tracker import Tracker, require_tracker

TUNE = ("tune", "--conv", SMALL, "--timeout", "5m", "--fresh", "--jobs", 1, "--out", "run", "--json")
H100, RTX3090, HANGING = {}, {"TVMTC_EMULATOR_GPU": "rtx3090"}, {"TVMTC_EMULATOR_FAULTS": "hang=1"}


@pytest.fixture(scope="module")
def laptop(emulated):
    """It has no driver, but its cubins suit the emulator."""
    return {**emulated, "LD_PRELOAD": "", "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="module")
def served(emulated):
    with Serving(env=emulated) as serving:
        yield serving


def joining(serving, key, env):
    return Serving("server", "--rpc", serving.tracker, "--rpc-key", key, env=env)


@contextlib.contextmanager
def taken(serving, key, patience=PATIENT):
    """Reservations, and the servers that they get."""
    with contextlib.closing(Reservations(Address.parse(serving.tracker), key, "")) as reservations:
        yield reservations, reservations.gather(lambda gpu: "", patience, lambda: None)


def results(folder):
    rows = logged_rows(folder / "run")
    return [[row[key] for key in ("gpu", "driver", "schedule", "outcome", "time_us", "error")] for row in rows]


def test_a_laptop_gets_the_very_results_of_a_local_run(tvmtc, served, laptop, emulated, tmp_path_factory):
    """The emulator's clock is repeatable, so another way of timing or checking would show."""
    here, there = tmp_path_factory.mktemp("here"), tmp_path_factory.mktemp("there")
    tvmtc(*TUNE, "--trials", 1, cwd=here, env=emulated)
    report = json.loads(tvmtc(*TUNE, "--trials", 1, "--rpc", served.tracker, cwd=there, env=laptop).stdout)
    assert results(there) == results(here) != []
    assert (report["target"], report["measured"], report["layers"][0]["tensor_cores"]) == ("h100", True, "yes")
    assert f"Candidates measured: 1 on {served.servers[0]}." in report["notes"]


def test_a_remote_wrong_answer_is_caught(tvmtc, served, laptop, emulated, tmp_path):
    with joining(served, "faulty", emulated | {"TVMTC_EMULATOR_FAULTS": "wrong=1"}):
        remote = ("--rpc", served.tracker, "--rpc-key", "faulty")
        done = tvmtc(*TUNE, "--trials", 1, *remote, cwd=tmp_path, env=laptop, status=1)
    assert "0 valid, 2 wrong answer" in done.stderr


def test_a_server_dies_mid_kernel_and_others_join(served, laptop, emulated, tmp_path):
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(joining(served, "pool", emulated | HANGING))
        remote = ("--rpc", served.tracker, "--rpc-key", "pool")
        run = stack.enter_context(Command(*TUNE, "--trials", 2, *remote, cwd=tmp_path, env=laptop))
        until(lambda: any(has_loaded(worker, "kernel.so") for worker in first.workers("bench")))
        other = stack.enter_context(joining(served, "pool", emulated | RTX3090))
        assert len(first.kill()) == 1  # the one that hangs
        second = stack.enter_context(joining(served, "pool", emulated))
        report = json.loads(run.finish()[0])
    assert report["layers"][0]["trials"] == {"valid": 2}
    assert {(row["gpu"], row["outcome"]) for row in logged_rows(tmp_path / "run")} == {("h100", "valid")}
    assert report["notes"] == [
        f"Candidates measured: 2 on {second.servers[0]}.",
        f"Lost {first.servers[0]} during the run: the connection broke.",
        f"Left out {other.servers[0]}: its card is the RTX 3090 (936 GB/s).",
    ]


def test_with_no_server_left_the_run_stops_and_blames_no_candidate(served, laptop, emulated, tmp_path):
    remote = ("--rpc", served.tracker, "--rpc-key", "last", "--rpc-wait", "1s")
    with (
        joining(served, "last", emulated | HANGING) as last,
        Command(*TUNE, "--trials", 2, *remote, cwd=tmp_path, env=laptop) as run,
    ):
        until(lambda: any(has_loaded(worker, "kernel.so") for worker in last.workers("bench")))
        last.kill()
        errors = run.finish(status=1)[1]
    assert f"lost {last.servers[0]} (the connection broke), and no server came in 1 s\nfix: " in errors
    assert logged_rows(tmp_path / "run") == []


def test_a_busy_server_is_waited_for_and_a_frozen_one_is_given_up(served, monkeypatch):
    with taken(served, "h100") as (_, (server,)):
        with taken(served, "h100", patience=0) as (second, none):
            assert (none, list(second.problems.values())) == ([], ["another run is using it"])
        server._channel.connection.settimeout(0.2)
        monkeypatch.setattr(channel, "_ANSWER_SECONDS", 0.2)
        (process := psutil.Process(served.process.pid)).suspend()
        try:
            until(lambda: process.status() == psutil.STATUS_STOPPED)
            with pytest.raises(Lost, match="no answer"):
                server.ping()
            with pytest.raises(UserError, match=r"no answer in 0\.2 s"):
                require_tracker(Address.parse(served.tracker))
        finally:
            process.resume()
            monkeypatch.undo()
    with taken(served, "h100") as (_, (server,)):
        assert server.gpu.name == "h100"


def test_a_run_keeps_its_server_without_the_tracker_and_the_server_joins_the_next(emulated):
    with (
        Serving("tracker", env=emulated) as first,
        joining(first, "back", emulated) as server,
        taken(first, "back") as (_, (device,)),
    ):
        first.kill()
        device.ping()
        tracker = Address.parse(first.tracker)
        with contextlib.closing(Tracker(tracker)):
            assert list(map(str, until(lambda: require_tracker(tracker).get("back")))) == server.servers


def test_a_server_that_would_measure_otherwise_is_left_out(served, monkeypatch):
    ours = wire._software()
    monkeypatch.setattr(wire, "_software", lambda: {**ours, "tvmtc": "0.0.1"})
    with taken(served, "h100") as (held, none):
        assert (none, *held.problems.values()) == (
            [],
            f"it has tvmtc {ours['tvmtc']}, and this machine has 0.0.1",
        )


def test_several_keys_need_a_choice(served, emulated):
    with (
        joining(served, "other", emulated),
        pytest.raises(UserError, match=r"several keys\nfix: pass --rpc-key with one of .*h100.*other"),
    ):
        Reservations(Address.parse(served.tracker), None, "auto")


def test_an_unknown_key_is_refused_with_the_known_ones(served):
    with pytest.raises(UserError, match=r"no server with the key h200\nfix: pass --rpc-key with one of .*h100"):
        Reservations(Address.parse(served.tracker), "h200", "")


def test_serve_listens_on_loopback_alone_and_says_how_to_reach_it(emulated):
    with Command("serve", "tracker", "--port", 0, env=emulated) as serving:
        port = int(serving.process.stdout.readline().rpartition(":")[2])
        assert f"ssh -N -L 127.0.0.1:{port}:127.0.0.1:{port} " in serving.process.stdout.readline()
        assert f"scp THIS-MACHINE:{emulated['TVMTC_RPC_CERTIFICATE']} ~/" in serving.process.stdout.readline()
        sockets = psutil.Process(serving.process.pid).net_connections()
        listening = [each.laddr for each in sockets if each.status == "LISTEN"]
        assert listening == [("127.0.0.1", port)]
        with pytest.raises(UserError, match="has no servers"):
            Reservations(Address("127.0.0.1", port), None, "auto")
        with Command("serve", "tracker", "--port", port, env=emulated) as second:
            assert "Address already in use\nfix: choose another --port" in second.finish(status=1)[1]
        serving.process.terminate()
        assert serving.finish(status=143)[1].strip() == "Stopped."


def test_local_and_remote_cards_of_the_target_work_at_once(served, emulated, tmp_path):
    """Every kernel hangs, so each card keeps one of the first three. The run's death frees them all."""
    env = with_cards(emulated, tmp_path, HANGING, RTX3090, HANGING)
    arguments = ("--trials", 12, "--devices", "all", "--target", "h100", "--rpc", served.tracker, "--rpc-key", "slow")
    elsewhere = {"TVMTC_CACHE": str(tmp_path / "server")}  # or it would take turns with the local GPU 0
    with (
        joining(served, "slow", emulated | HANGING | elsewhere) as server,
        Command(*TUNE, *arguments, cwd=tmp_path, env=env) as run,
    ):
        until(lambda: sum(has_loaded(x, "kernel.so") for x in run.workers("bench") + server.workers("bench")) == 3)
        assert sorted(worker.environ()["CUDA_VISIBLE_DEVICES"] for worker in run.workers("bench")) == ["0", "2"]
        run.kill()
        until(lambda: not server.workers("bench"))


def test_cards_of_two_kinds_need_a_choice(tvmtc, emulated, tmp_path):
    env = with_cards(emulated, tmp_path, H100, RTX3090)
    errors = tvmtc(*TUNE, "--devices", "0-1", cwd=tmp_path, env=env, status=1).stderr
    assert re.search(r"GPU 0 is the H100 .*, GPU 1 is the RTX 3090 .*\nfix: choose one kind with --target", errors)
    errors = tvmtc(*TUNE, "--devices", "1", "--target", "h100", cwd=tmp_path, env=env, status=1).stderr
    assert "GPU 1: its card is the RTX 3090, not h100" in errors
    assert not (tmp_path / "run").exists()


@pytest.mark.gpu
def test_real_kernels_run_through_the_tracker(tvmtc, tmp_path):
    conv = ("--conv", "n=2,c=64,h=28,w=28,k=64,r=3,s=3,pad=1", "--trials", 4, "--jobs", 4, "--timeout", "1m")
    with Serving("--devices", 0, env=os.environ) as serving:
        remote = ("--rpc", serving.tracker, "--fresh", "--json")
        report = json.loads(tvmtc("tune", *conv, *remote, cwd=tmp_path).stdout)  # it sees no GPU
    (layer,) = report["layers"]
    assert (layer["status"], layer["measured"], layer["tensor_cores"]) == ("tuned", True, "yes")
    assert f"Candidates measured: {layer['trials']['valid']} on {serving.servers[0]}." in report["notes"]
    assert layer["error"] < 2e-3
    assert 0 < layer["roofline"] < 1
