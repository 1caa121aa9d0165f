"""The manual's code runs, on the emulator. A page may use the files that earlier ones wrote."""

from tests.exporting.conftest import worker_in
from tests.manual.pages import PAGES

__all__ = ["worker_in"]

#: Words of what does not run here, with where it does.
ELSEWHERE = {
    "python3 -m venv": ".ci/run installs, and test_wheel.py runs the main job",
    "libcudart": "exporting/test_library.py runs this very block without tvmtc",
    "JSONDatabase": "so does record/test_plain_metaschedule.py",
    "torch": "pytorch/test_inductor.py runs these very blocks",
    "module.so": "and this",
    "-- python": "explain/test_live.py has stand-ins for the profilers",
    "cmake": "exporting/serving/test_serving.py builds the example",
    "build/example": "and runs it",
    "sized.so": "exporting/serving/test_serving.py has a smaller range of shapes",
    "selftest": "cli/test_selftest.py gives it smaller layers",
    "--target orin": "exporting/test_arm.py has the linker",
    "aarch64": "for both",
    "gpu-box": "tuning/test_many_gpus.py has a relay in place of SSH",
    "--rpc": "and its own servers, on free ports",
}
#: In the order of reading, with some of what each prints.
PRINTED = {
    "README": "Throughput:",
    "tuning": "1 of 1 records have a time",
    "export": "Wrote trunk.so",
    "precision": "serve 1 float layer",
    "explain": "Kernels: 11 in both",
    "tvm": "cast fp32 to fp16",
}


def test_a_reader_can_follow_every_page(worker_in, emulated, tmp_path):
    reader = worker_in("tests.manual.reader", emulated)
    reader("sit_down", tmp_path)
    for page in dict.fromkeys([*PRINTED, *PAGES]):
        assert PRINTED.get(page, "") in reader("follow", page, list(ELSEWHERE)), page
