"""A search on an 80-column terminal, until Ctrl-C."""

import contextlib
import os
import pty
import re
import signal
import subprocess
import sys

import psutil

from tests.runs import SMALL, logged_rows


def test_the_bar_shows_and_ctrl_c_ends_everything(emulated, tmp_path):
    screen, terminal = pty.openpty()
    process = subprocess.Popen(
        [sys.executable, "-m", "tvmtc", "tune", "--conv", SMALL, "--time", "1h", "--timeout", "5m", "--fresh"],
        cwd=tmp_path,
        env={**emulated, "TERM": "xterm", "COLUMNS": "80"},
        stdout=terminal,
        stderr=terminal,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it as ignored
    )
    os.close(terminal)
    shown = b""
    try:
        while not re.search(rb"best [\d.]+ us, \d+:\d\d left", shown):
            shown += os.read(screen, 4096)
        workers = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(OSError):  # the end of a terminal's output
            while chunk := os.read(screen, 4096):
                shown += chunk
        assert process.wait() == 130
    finally:
        process.kill()
        os.close(screen)

    assert b"Interrupted" in shown
    assert b"Traceback" not in shown
    assert shown.rfind(b"\x1b[?25h") > shown.rfind(b"\x1b[?25l"), "the cursor must be shown again"
    assert len(workers) >= 2
    for worker in psutil.wait_procs(workers, timeout=5)[1]:
        with contextlib.suppress(psutil.NoSuchProcess):
            assert worker.status() == psutil.STATUS_ZOMBIE
    assert logged_rows(tmp_path / "tvmtc-runs/conv-h100")[0]["outcome"] == "valid"
