"""Contexts, ranges of batches and shapes, and several cards, from Python, from C and behind Triton."""

import contextlib
import importlib.util
import os
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.exporting.models import weights, write_onnx
from tests.exporting.serving import sized
from tests.graph.builders import node
from tests.processes import until
from tests.runs import contents
from tests.test_compatibility import unpack
from tvmtc.errors import UserError
from tvmtc.exporting import feeds, manifest, reference
from tvmtc.exporting.deploying import folder as folders
from tvmtc.exporting.deploying import triton
from tvmtc.exporting.manifest import Batches, TensorSpec
from tvmtc.exporting.running import buckets
from tvmtc.toolchain import nvrtc
from tvmtc.workload.cards import CARDS

HERE = Path(__file__).parent
X = np.random.default_rng(0).standard_normal((6, 16)).astype("f2")
HALF = dict.fromkeys(("x", "y", "z", "shift"), "f2")  # so that no kernel is needed to cast
W = weights(16, 16).astype("f2")
SERVER = "tests.exporting.serving.server"


@pytest.fixture(scope="module")
def call(worker_in, device):
    return worker_in(SERVER, device)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tvmtc, device):
    """m.onnx, and its bundle for batches of 1 to 6, which has moved. A batch of 5 is padded."""
    folder = tmp_path_factory.mktemp("serving")
    nodes = [node("Gemm", "x,w,b", "y"), node("Relu", "x", "z")]
    write_onnx(folder / "m.onnx", nodes, {"x": (1, 16)}, ["y", "z"], types=HALF, w=W, b=W[0])
    arguments = ("--batch", "1..6", "--jobs", 1, "--bundle", "first", "--triton", "repository")
    tvmtc("export", "m.onnx", *arguments, cwd=folder, env=device)
    (folder / "first").rename(folder / "the bundle")
    return folder


@pytest.fixture(scope="module")
def library(folder):
    return folder / "the bundle/model.so"


@pytest.fixture(scope="module")
def answers(call, library):
    """To the first sample, the first two, and so on."""
    return call("call", library, [[X[:samples]] for samples in range(1, 7)])[1]


@pytest.fixture(scope="module")
def old(folder):
    """A library of format 1. It holds the emulator's build of its kernels."""
    return unpack("finished", folder / "old") / "model.so"


@pytest.fixture(scope="module")
def bare(device):
    """An environment with nothing but the driver."""
    name = "LD_PRELOAD" if "TVMTC_EMULATOR" in device else "LD_LIBRARY_PATH"
    return {name: device.get(name, "")}


@pytest.fixture(scope="module")
def on_emulator(device):
    if "TVMTC_EMULATOR" not in device:
        pytest.skip("it needs the emulator's cards")


def program(name):
    return shutil.which(name) or pytest.skip(f"needs {name}")


def run(*command, cwd, env, status=0):
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def compile_c(source, folder, *more):
    """Through pkg-config, whose output is quoted for a shell."""
    env = {"PATH": os.defpath, "PKG_CONFIG_PATH": str(folder / "the bundle/lib/pkgconfig")}
    flags = shlex.split(run(program("pkg-config"), "--cflags", "--libs", "tvmtc", cwd=folder, env=env))
    run("cc", "-Wall", "-Werror", source, "-o", source.stem, *flags, *more, cwd=folder, env=env)
    return folder / source.stem


@pytest.fixture(scope="module")
def example(folder):
    return compile_c(folder / "the bundle/example/example.c", folder, "-std=c11", "-pedantic", "-Wextra")


def test_each_batch_of_the_range_is_right(folder, answers):
    for samples, got in enumerate(answers, 1):
        found = reference.check(got, folder / "m.onnx", {"x": X[:samples]}, copies=samples, quantized=False)
        assert [y.shape for y in got.values()] == [(samples, 16)] * 2 and max(x.error for x in found) < 2e-3


@pytest.mark.parametrize("behaviour", ["serve_threads", "call_warm", "keep_outputs", "bind", "misuse"])
def test_a_python_server(call, library, behaviour):
    call(behaviour, library, X)


def test_contexts_of_an_old_library_share_its_weights(call, old, on_emulator):
    call("serve_a_plain_library", old)


def test_run_checks_and_times_a_batch_within_the_range(call, folder, library):
    np.save(path := folder / "x.npy", X[:5])
    outcome = call("invoke", "run", (library, str(path)), {"check": folder / "m.onnx", "bench": True, "runs": 20})
    assert [(y["shape"], y["check"]["passed"]) for y in outcome["outputs"]] == [([5, 16], True)] * 2
    assert outcome["samples_per_second"] == pytest.approx(5e6 / outcome["latency_us"]["p50"], 0.15)
    np.save(path, X[0])
    outcome = call("invoke", "run", (library, str(path)), {"bench": True, "runs": 1})
    assert [x["function"] for x in outcome["kernels"]] == [
        x.function for x in manifest.read(library).variants[-1].launches
    ]
    np.save(path, np.zeros((7, 16)))
    with pytest.raises(UserError, match=r"is 7x16\nfix: give \(1..6\)x16"):
        call("invoke", "run", (library, str(path)))


def test_the_example_builds_with_cmake_and_runs(folder, library, answers, bare, tmp_path):
    env, cmake = {"PATH": os.defpath}, program("cmake")
    run(cmake, "-S", library.with_name("example"), "-B", ".", cwd=tmp_path, env=env)
    run(cmake, "--build", ".", cwd=tmp_path, env=env)
    X[:1].tofile(tmp_path / "x")
    said = run("./example", library, "x", "y", "z", cwd=tmp_path, env=bare)
    assert "batches 1 to 6\ninput x: 1 16 float16\n" in said
    np.testing.assert_equal({name: np.fromfile(tmp_path / name, "f2")[None] for name in "yz"}, answers[0])
    loaded = run("ldd", "./example", cwd=tmp_path, env={**env, **bare})
    assert "python" not in loaded.replace(str(tmp_path), "") and loaded.count(str(library.parent)) == 5


def test_a_c_server(folder, library, answers, device, bare, tmp_path):
    driver = bare.get("LD_PRELOAD", "-l:libcuda.so.1")
    server = compile_c(HERE / "server.c", folder, f"-I{nvrtc.headers('cudart')}", "-pthread", driver)
    X.tofile(tmp_path / "x")
    said = run(server, library, "x", shutil.copy(library, tmp_path / "other.so"), cwd=tmp_path, env=bare)
    for samples, want in enumerate(answers, 1):
        got = np.fromfile(tmp_path / str(samples), "f2")
        assert np.array_equal(got[: 16 * samples], want["y"].ravel()) and not got[16 * samples :].any()
    fix = "give (1..6)x16 float16"
    assert said.splitlines() == [
        f"1 the input 'x' is 7x16 float16: {fix}",
        f"1 the input 'x' is 2x16 int32: {fix}",
        "1 the input 'x' is not on GPU 0: put it there, or set on_host if it is on the host",
        "1 the output 'y' is 1x16 float16: give 2x16 float16",
        "1 the input 'x' has a null pointer",
        "1 the model has 1 input(s) and 2 output(s)",
        "3 there is no usable GPU 99: cuDeviceGet gave CUDA_ERROR_INVALID_DEVICE",
    ]


def test_c_runs_an_old_library(call, example, old, bare, on_emulator, tmp_path):
    (x,) = feeds.noise(manifest.read(old).inputs).values()
    x.tofile(tmp_path / "x")
    run(example, old, "x", "y", cwd=tmp_path, env=bare)
    assert (tmp_path / "y").read_bytes() == call("call", old, [[x]])[1][0]["y"].tobytes()


def test_c_refuses_what_it_cannot_run(example, old, bare, on_emulator, tmp_path):
    data = old.read_bytes()
    for content, more, message in [
        (b"", {}, "m.so is not a shared library"),
        (data[:-100], {}, "is cut off"),
        (data.replace(b"tvmtc_library", b"other_library"), {}, "not a library of tvmtc's"),
        (data.replace(b'"tvmtc_library": 1', b'"tvmtc_library": 9'), {}, "has format 9"),
        (data.replace(b'"copies": 1', b'"copies": ]'), {}, "is damaged"),
        (data.replace(b'"tvm": "0.27', b'"tvm": "0.99'), {}, "built by TVM 0.99"),
        (data.replace(b"EMULATED", b"________"), {}, "CUDA_ERROR_INVALID_IMAGE"),
        (data, {"TVMTC_EMULATOR_GPU": "rtx3090"}, "for the H100 (sm_90a), and this GPU is the NVIDIA GeForce RTX 3090"),
        (data, {"TVMTC_EMULATOR_DRIVER": "12040"}, "update it to 580"),
    ]:
        (tmp_path / "m.so").write_bytes(content)
        assert message in run(example, "m.so", cwd=tmp_path, env=bare | more, status=1)
    assert "cannot be opened" in run(example, "gone.so", cwd=tmp_path, env=bare, status=1)


def test_a_library_for_several_cards_picks_this_ones(call, example, bare, on_emulator, tmp_path):
    """Its samples share an input."""
    nodes = [node("Gemm", "x,w", "a"), node("Add", "a,shift", "y")]
    path = write_onnx(tmp_path / "m.onnx", nodes, {"shift": (16,), "x": (1, 16)}, types=HALF, w=W)
    options = {"target": ["h200", "rtx3090", "h100"], "batch": "5..6", "jobs": 1}
    described = call("invoke", "export", (path, library := tmp_path / "m.so"), options)
    card, (got,) = call("call", library, [[X[5], X[:5]]])
    assert card == "H100" and np.allclose(got["y"], X[:5] @ W + X[5], atol=1e-2)
    with pytest.raises(UserError, match=r"give \(5..6\)x16"):
        call("call", library, [[X[3], X[:2]]])
    X[5].tofile(tmp_path / "shift"), X[:5].tofile(tmp_path / "x")
    for name in ("h100", "rtx3090"):
        said = run(example, library, "shift", "x", name, cwd=tmp_path, env=bare | {"TVMTC_EMULATOR_GPU": name})
        assert f"for the {CARDS[name].title}, batches 5 to 6" in said
        assert np.allclose(np.fromfile(tmp_path / name, "f2"), got["y"].ravel(), atol=1e-2)
    others = [replace(CARDS["h100"], title="GH200"), CARDS["rtx4090"], CARDS["a100"]]
    assert [{x.target for x in buckets.variants_for(described, gpu)} for gpu in others] == [
        {"h200"},
        {"rtx3090"},
        set(),
    ]


def test_an_output_whose_size_depends_on_the_data(call, example, bare, tmp_path):
    nodes, inputs = [node("Gemm", "x,w", "a"), node("Slice", "a,start,end", "y")], {"x": (6, 16), "end": (1,)}
    path = write_onnx(
        tmp_path / "m.onnx", nodes, inputs, types=HALF | {"end": "i8"}, start=[0], w=np.eye(16, dtype="f2")
    )
    call("invoke", "export", (path, library := tmp_path / "m.so"), {"jobs": 1})
    np.testing.assert_equal(call("call_a_context", library, [X, end := np.array([3])]), {"y": X[:3]})
    X.tofile(tmp_path / "x"), end.tofile(tmp_path / "end")
    assert "its shape is in output 1" in run(example, library, "x", "end", "y", "shape", cwd=tmp_path, env=bare)
    assert np.fromfile(tmp_path / "shape", "i8").tolist() == [3, 16]
    assert np.array_equal(np.fromfile(tmp_path / "y", "f2")[:48], X[:3].ravel())


@pytest.fixture(scope="module")
def ranged(call, folder):
    """A library for a range of shapes, which `tune` has seen first."""
    path, where = sized.network(folder / "sized.onnx"), {"out": folder / "run", "trials": 0, "jobs": 1}
    call("invoke", "tune", (path,), {"input_shapes": [sized.RANGE], **where})
    call("invoke", "export", (folder / "run", folder / "sized.so"), {"jobs": 1})
    return folder / "sized.so"


@pytest.fixture(scope="module")
def sized_answers(call, ranged):
    return call("call", ranged, [[sized.image(shape)] for shape in sized.SHAPES])[1]


def test_each_band_of_a_range_has_its_own_run_and_all_share_the_weights(folder, ranged):
    described = manifest.read(ranged)
    assert (described.to_json()["tvmtc_library"], described.unapplied) == (3, [])
    assert [[x.source for x in of.launches if x.kind == "conv"] for of in described.variants] == [["tuned"]] * 2
    assert len(list((folder / "run/shapes").iterdir())) == 1
    assert len({x.band.elements for x in described.variants}) == 2


def test_each_shape_of_a_range_is_right(folder, sized_answers):
    for shape, got in zip(sized.SHAPES, sized_answers, strict=True):
        found = reference.check(got, folder / "sized.onnx", {"x": sized.image(shape)}, copies=1, quantized=False)
        assert max(x.error for x in found) < 2e-3


def test_a_range_gives_what_a_static_export_gives(call, folder, ranged, sized_answers):
    shape = sized.SHAPES[2]
    call("invoke", "export", (folder / "run", static := folder / "static.so"), {"input_shapes": shape, "jobs": 1})
    (want,) = call("call", static, [[sized.image(shape)]])[1]
    assert manifest.read(static).to_json()["tvmtc_library"] == 1
    for name, y in want.items():  # their kernels may sum in other orders
        np.testing.assert_allclose(sized_answers[2][name], y, rtol=1e-3, atol=1e-5, strict=True)


@pytest.mark.parametrize("behaviour", ["serve_threads", "fill_the_callers_tensors", "bind", "misuse"])
def test_a_python_server_of_any_size(call, ranged, behaviour):
    call("serve_any_size", behaviour, ranged)


def test_run_takes_a_shape_of_the_range(call, folder, ranged):
    options = {"input_shapes": (2, 16, 7, 6), "check": folder / "sized.onnx", "bench": True, "runs": 1}
    outcome = call("invoke", "run", (ranged,), options)
    assert [(y["shape"][2:], y["check"]["passed"]) for y in outcome["outputs"]] == [([4, 3], True), ([1, 1], True)]
    assert {x["floor_us"] for x in outcome["kernels"]} == {None}
    assert all(x["floor_us"] for x in call("invoke", "run", (ranged,), {"bench": True, "runs": 1})["kernels"])


def test_c_takes_any_shape_of_the_range(example, ranged, sized_answers, bare, tmp_path):
    for at, (shape, want) in enumerate(zip(sized.SHAPES, sized_answers, strict=True)):
        sized.image(shape).tofile(tmp_path / "x")
        run(example, ranged, "x".join(map(str, shape)) + "=x", f"y{at}", f"mean{at}", cwd=tmp_path, env=bare)
        assert all((tmp_path / f"{name}{at}").read_bytes() == y.tobytes() for name, y in want.items())
    for text in ("1x16x5x7", "1x16x16x6", "0x16x5x6"):
        said = run(example, ranged, f"{text}=x", cwd=tmp_path, env=bare, status=1)
        assert f"'x' is {text} float16: give (1..3)x16x(5..15)x(6..12 by 2) float16" in said


def test_c_runs_more_shapes_than_it_keeps_graphs_for(folder, ranged, bare, tmp_path):
    sized.image(sized.SHAPES[1]).tofile(tmp_path / "x")
    said = run(compile_c(HERE / "sweep.c", folder), ranged, "x", cwd=tmp_path, env=bare)
    assert said == "132 shapes, 1 row for each sample\n"


def test_a_range_takes_new_weights(call, ranged, tmp_path):
    path, x = sized.network(tmp_path / "new.onnx", seed=1), sized.image(sized.SHAPES[0])
    call("invoke", "export", (ranged, tmp_path / "new.so"), {"model": path})
    (got,) = call("call", tmp_path / "new.so", [[x]])[1]
    assert max(each.error for each in reference.check(got, path, {"x": x}, copies=1, quantized=False)) < 2e-3


def test_triton_joins_requests_of_one_size(ranged):
    config = triton.files(manifest.read(ranged))["config.pbtxt"].decode()
    assert "max_batch_size: 3" in config and config.count("dims: [16, -1, -1]") == 2 and "dims: [16, 1, 1]" in config


@pytest.mark.parametrize("name", ["example/example.c", "model.so", "lib", "tvmtc-files.json"])
def test_a_bundle_never_overwrites_the_users_files(call, library, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=f"{name} (exists, and is not as tvmtc wrote it|is not a folder)"):
        call("invoke", "bundle", (library, tmp_path))
    assert contents(tmp_path) == {name: b"mine"}


def test_a_bundle_replaces_an_earlier_one(call, library, old, tmp_path):
    folders.write(tmp_path, {"include/tvmtc.h": b"an earlier release's"}, old, "model.so")
    (tmp_path / "notes.txt").write_text("mine")
    call("invoke", "bundle", (library, tmp_path))
    got, want = contents(tmp_path), contents(library.parent)
    assert got | {folders.INDEX: b""} == want | {folders.INDEX: b"", "notes.txt": b"mine"}
    assert {name.split("/")[1] for name in got if name.startswith("licenses/")} == {
        *("apache-tvm", "apache-tvm-ffi", "nvidia-cuda-runtime", "tvmtc")
    }


def test_triton_joins_requests_only_where_it_can(library):
    def config(**changes):
        return triton.files(replace(manifest.read(library), **changes))["config.pbtxt"].decode()

    assert all(text in config() for text in ("max_batch_size: 6", "dynamic_batching", "dims: [16]"))
    unjoined = config(batches=Batches(least=2, most=6, input_rows=[1], output_rows=[1, 1]))
    assert "max_batch_size: 0" in unjoined and "dims: [-1, 16]" in unjoined and "dynamic_batching" not in unjoined
    odd = config(batches=None, inputs=[TensorSpec(name='a"\\\né', shape=[], dtype="int64")])
    assert r'name: "a\042\134\012\303\251" data_type: TYPE_INT64 dims: [1] }' in odd


@contextlib.contextmanager
def triton_server(repository, device):
    """The server in PyTriton's wheel, on loopback. The package itself needs NumPy 1, and is not imported."""
    if not (package := importlib.util.find_spec("pytriton")):
        pytest.skip("needs: pip install --no-deps nvidia-pytriton")
    home = Path(package.origin).with_name("tritonserver")
    stub = home / "python_backend_stubs" / sysconfig.get_python_version() / "triton_python_backend_stub"
    shutil.copy(
        stub, shutil.copytree(home / "backends/python", (backends := repository.with_name("backends")) / "python")
    )
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [home / "bin/tritonserver", f"--model-repository={repository}", f"--backend-directory={backends}"]
    command += ["--http-address=127.0.0.1", f"--http-port={port}", "--allow-grpc=false", "--allow-metrics=false"]
    libraries = [
        sysconfig.get_config_var("LIBDIR"),
        home.parents[1] / "nvidia_pytriton.libs",
        device.get("LD_LIBRARY_PATH"),
    ]
    env = {"LD_LIBRARY_PATH": os.pathsep.join(map(str, filter(None, libraries)))}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"  # it ignores PYTHONPATH
    with subprocess.Popen(command, cwd=HERE.parents[2], env=device | env) as server:
        try:
            for _ in range(3000):
                assert server.poll() is None
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield f"127.0.0.1:{port}"
        finally:
            server.terminate()


def test_triton_serves_it_with_dynamic_batching(folder, device, answers, capfd):
    http = pytest.importorskip("tritonclient.http")
    config = folder / "repository/m/config.pbtxt"
    config.write_text(config.read_text().replace("microseconds: 100", "microseconds: 60000000"))  # until 6 have come

    def ask(x):
        with http.InferenceServerClient(address) as client:
            tensor = http.InferInput("x", list(x.shape), "FP16").set_data_from_numpy(x)
            return client.infer("m", [tensor]).as_numpy("y")

    with triton_server(folder / "repository", device) as address, ThreadPoolExecutor(3) as threads:
        got = list(threads.map(ask, [X[:1], X[1:3], X[3:]]))
        with http.InferenceServerClient(address) as client:
            # It counts a run after it has answered.
            until(lambda: client.get_inference_statistics("m")["model_stats"][0]["inference_count"] >= 6)
            until(lambda: client.get_inference_statistics("m")["model_stats"][0]["execution_count"])
            (counts,) = client.get_inference_statistics("m")["model_stats"]
    assert np.array_equal(np.concatenate(got), answers[5]["y"])
    assert (counts["inference_count"], counts["execution_count"]) == (6, 1)
    assert "Traceback" not in capfd.readouterr().err
