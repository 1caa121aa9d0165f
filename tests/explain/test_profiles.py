"""Every layout of a profile, clean and as people save it."""
# ruff: noqa: E501 (a table's rows are clearest unbroken)

import contextlib
import gzip
import itertools
import json
import re
import sqlite3
import tracemalloc

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.explain.samples import NSYS, SGEMM, XMMA, as_json, explain, refusal, verdicts
from tvmtc.errors import UserError
from tvmtc.explain import files, text

OWN = "void mine<(int)4, float>(T2 *, int)"
#: What each of LAYOUTS holds.
EXPECTED = [(XMMA, "yes", 2, 3000.0), (OWN, "unknown", 1, 1234.0)]
NCU = '"ID","Process ID","Kernel Name","CC","Section Name","Metric Name","Metric Unit","Metric Value"\n'
TORCH = "Name  Self CPU %  Self CPU  CPU total %  CPU total  CPU time avg  Self CUDA  Self CUDA %  CUDA total  CPU Mem  # of Calls"


def event(name, microseconds, category="kernel"):
    return json.dumps({"ph": "X", "cat": category, "name": name, "dur": microseconds, "args": {"grid": [1, 1, 1]}})


def ncu_page(name, duration):
    return f"  {name} (8, 1, 1)x(128, 1, 1), Context 1, Stream 7, Device 0, CC 8.6\n    Duration   {duration}\n"


EVENTS = ",\n".join([event(XMMA, 1000), event(OWN, 1234), event("aten::mm", 9, "cpu_op"), event(XMMA, 2000)])
LAYOUTS = {
    "nsys csv": f'Time (%),Total Time (ns),Instances,Name\n70.9,3000000,2,{XMMA}\n29.1,1234000,1,"{OWN}"\n',
    "nsys csv, never quoted": f"Time (%),Total Time (ns),Instances,Name\n70.9,3000000,2,{XMMA}\n29.1,1234000,1,{OWN}\n",
    "line breaks in cells": 'Time (%),"Total Time\n(ns)",Instances,Note,Name\n'
    f'70.9,3000000,2,"a ""b""\n\nKernel Name,Calls\n",{XMMA}\n29.1,1234000,1,"c\nd","{OWN.replace(" ", chr(10), 2)}"\n',
    "a stray quotation mark": f'"Hello, world\nTime (%),Total Time (ns),Instances,Name\n70.9,3000000,2,{XMMA}\n29.1,1234000,1,"{OWN}"',
    "decimal commas": f"Time (%);Total Time (ms);Instances;Name\n70,9;3,000;2;{XMMA}\n29,1;1,234;1;{OWN}\n;4,234;3;Total",
    "thousands commas": f'Time (%),Total Time (us),Instances,Name\n70.9,"3,000",2,{XMMA}\n29.1,"1,234",1,"{OWN}"\n',
    "thousands points": f"Time (%);Total Time (µs);Instances;Name\n70,9;3.000;2;{XMMA}\n29,1;1.234;1;{OWN}\n",
    "thousands spaces": f"Time (%)  Total Time (ns)  Instances  Name\n70,9  3 000 000  2  {XMMA}\n29,1  1 234 000  1  {OWN}",
    "seconds": f"Time (%) Total Time (sec) Instances Name\n70.9 0.003 2 {XMMA}\n29.1 1.234e-03 1 {OWN}\n",
    "old nsys": f"Time(%) Time (ns) Instances Average Name\n70.9 3000000 2 1500000.0 {XMMA}\n29.1 1234000 1 1.0 {OWN}\n",
    "nsys window": f"Time\tTotal Time\tInstances\tName\n70.9%\t3.000 ms\t2\t{XMMA}\n29.1%\t1,234.0 μs\t1\t{OWN}\n",
    "markdown": f"| Total Time (ns) | Instances | Name |\n|--|--|--|\n| 3,000,000 | 2 | {XMMA} |\n| 1,234,000 | 1 | {OWN} |",
    "nsys kernels and copies": "Time (%)  Total Time (ns)  Instances  Category  Operation\n"
    f"50 3000000 2 CUDA_KERNEL {XMMA}\n30 1234000 1 CUDA_KERNEL {OWN}\n20 999 1 MEMORY_OPER copy\n",
    "nsys trace": "Start (ns)  Duration (ns)  CorrId  GrdX  Bytes (MB)  Device  Name\n"
    f"1  1000000  5  8    T4 (0)  {XMMA}\n2  2000000  6  8    T4 (0)  {XMMA}\n3  1234000  7  8    T4 (0)  {OWN}\n"
    "4  700  8    0.1  T4 (0)  [CUDA memset]\n",
    "nvprof": "==1== Profiling result:\n Type  Time(%)  Time  Calls  Avg  Min  Max  Name\n"
    f" GPU activities:  60.00%  3.0000ms  2  1.5ms  1ms  2ms  {XMMA}\n  30.00%  1234.0us  1  1ms  1ms  1ms  {OWN}\n"
    "  10.00%  1.0us  1  1us  1us  1us  [CUDA memcpy HtoD]\n API calls:  9.0%  9.0ms  1  9ms  9ms  9ms  other\n",
    "nvprof csv": '"Type","Time(%)","Time","Calls","Name"\n,%,ms,,\n'
    f'"GPU activities",70.9,3.0,2,"{XMMA}"\n"GPU activities",29.1,1.234,1,"{OWN}"\n"API calls",9,9,1,"other"\n',
    "ncu csv": NCU
    + "".join(
        f'"{number}","7","{name}","8.6","GPU Speed Of Light","Duration","{unit}","{value}"\n'
        for number, (name, unit, value) in enumerate(
            [(XMMA, "ms", "1"), (XMMA, "us", "2,000.00"), (OWN, "ns", "1,234,000")]
        )
    ),
    "ncu raw": '"ID","Process ID","Kernel Name","gpu__time_duration.sum"\n"","","","usecond"\n'
    f'"0","7","{XMMA}","1000"\n"1","7","{XMMA}","2000"\n"2","7","{OWN}","1234"\n',
    "ncu text": ncu_page(XMMA, "ms  1") + ncu_page(XMMA, "msecond  2.00") + ncu_page(OWN, "us  1,234"),
    "ncu summary": f"  {XMMA} (8, 1, 1)x(32, 1, 1), Device 0, CC 8.6, Invocations 2\n    Duration  ms  1.00  2.00  1.50\n"
    f"  {OWN}, 2021-Mar-01 10:00:00, Context 1, Stream 7\n    Duration  usecond  1234\n",
    "torch table": f"{TORCH}\naten::mm  90.00%  9.000us  90.00%  9.000us  9.000us  4.234ms  99.00%  4.234ms  2.37 Gb  3\n"
    "step  10.00%  1.000us  10.00%  9.000us  9.000us  0.000us  0.00%  4.234ms  0 b  1\n"
    "step  0.00%  0.000us  0.00%  0.000us  0.000us  4.300ms  101.00%  4.300ms  0 b  1\n"
    f"{XMMA}  0.00%  0.000us  0  0.000us  0.000us  3.000ms  70.86%  3.000ms  0 b  2\n"
    f"{OWN}  0.00%  0.000us  0.00%  0.000us  0.000us  1.234ms  29.14%  1.234ms  0 b  1\n"
    "Memset (Device)  0.00%  0.000us  0.00%  0.000us  0.000us  1.000us  0.00%  1.000us  0 b  1\n"
    "Self CUDA time total: 4.235ms\n",
    "torch table, trimmed, in a comment": "# Name  Self CUDA  Self CUDA %  # of Calls\n# aten::mm  4.234ms  100.00%  3\n"
    f"# {XMMA}  3.000ms  70.86%  2\n#   {OWN}  1.234ms  29.14%  1\n",
    "trace": f'{{"deviceProperties": [{{"id": 0}}], "traceEvents": [\n{EVENTS}\n], "after": {event("k", 1)}}}',
    "unclosed trace": f"[\n{EVENTS},\n",
    "rocprof": f'"Name","Calls","TotalDurationNs","Percentage"\n"{XMMA}",2,3000000,70.9\n"{OWN}",1,1234000,29.1\n',
    "rocprofv3": '"Kind","Kernel_Name","Start_Timestamp","End_Timestamp"\n'
    f'"D","{XMMA}",5,1000005\n"D","{XMMA}",7,2000007\n"D","{OWN}",9,1234009\n',
}
SAVINGS = {
    "plain": str.encode,
    "BOM and CRLF": lambda content: content.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda content: content.encode("utf-16"),
    "UTF-16 without BOM": lambda content: content.encode("utf-16-be"),
    "gzip": lambda content: gzip.compress(content.encode()),
    "output above": lambda content: f"\x1b[32mmodel, name, range\x1b[0m\nstep 1 0.5 0.25 ok\0\n\n{content}".encode(),
}
PREFIXES = [
    *("0: ", " 12: ", "[rank3]: ", "[default0]:", "[1,0]<stdout>:", "node07: ", "train-1  | ", "(Worker pid=71) "),
    *("2025-03-14T10:20:31.1234567Z ", "[2025-03-14T10:20:31.123Z] ", "[10:20:31] ", "[03/14/2025-10:20:31] [I] "),
    *("2025-03-14 10:20:31,123 INFO [rank0]: ", "build\tRun tests\t2025-03-14T10:20:31.1234567Z ", "#12 3.456 "),
]
LISTS = {
    "NVBit": f"kernel 0 - {XMMA} - #thread-blocks 8, kernel instructions 9\n",
    "Nsight Compute": '==PROF== Profiling "mine" - 0: 0%....100% - 1 pass\n',
    "Nsight Systems": "Time (%)  Total Time (ns)  Instances  Name\n100.0  5  1  other\n",
    "rocprof": "Name,Calls,TotalDurationNs,Percentage\nanother,1,5,100\n",
    "list of names": f"{SGEMM}\n",
}


def summary(path):
    return [(it["name"], it["tensor_cores"], it["launches"], it["time_us"]) for it in as_json(path)["kernels"]]


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_answer(saved, layout, saving):
    assert summary(saved(SAVINGS[saving](LAYOUTS[layout]))) == EXPECTED


@pytest.mark.parametrize("end", ["", "\n"])
def test_colour_codes_in_a_short_file(saved, end):
    assert summary(saved(LAYOUTS["nsys csv"].replace(XMMA, f"\x1b[32m{XMMA}\x1b[0m") + end)) == EXPECTED


def test_shares_and_their_fixes():
    (run,) = as_json(NSYS)["runs"]
    assert run["shares"] == {
        **{"tensor_cores": 0.6, "other_cores": 0.37505, "unknown": 0.02495, "transposes": 0.2, "padding": 0.05}
    }
    advice = "\n".join(run["advice"])
    for pattern in ("transposes: 20.0%.*channels_last", "Padding: 5.0%.*multiples of 8", "fp32.*12.5%.*TF32"):
        assert re.search(pattern, advice)


@pytest.mark.parametrize(
    "paste",
    [
        lambda content: re.sub(" +", " ", content),
        lambda content: re.sub("(?m)^", "> ", content),
        lambda content: re.sub("(?m)^", "# ", content),
        lambda content: content.replace("  ", " \xa0").replace("---", "\u2014"),
        lambda content: re.sub(r"(?<=\d)[.,](?=\d)", lambda mark: ".,"[mark[0] == "."], content),
    ],
)
def test_a_paste_reads_like_the_original(saved, paste):
    assert summary(saved(paste(NSYS.read_text()))) == summary(NSYS)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_two_tables_are_two_runs_and_a_cut_name_is_unknown(saved, encoding):
    first = NSYS.read_text()
    runs = as_json(saved((first + first.replace(XMMA, f"{XMMA[:99]}…")).encode(encoding)))["runs"]
    assert [(run["tensor_cores"], len(run["kernels"])) for run in runs] == [("yes", 5), ("unknown", 5)]
    assert runs[1]["kernels"][0]["name"].endswith("…")
    assert "--format csv" in runs[1]["advice"][-1]


@pytest.mark.parametrize(
    "content",
    [
        "==PROF== Connected to process 1\n==WARNING== No kernels were profiled.\n",
        "==ERROR== ERR_NVGPUCTRPERM - The user does not have permission to access the counters\n",
        "SKIPPED: report.sqlite does not contain CUDA kernel data.\n",
        "Time (%)  Total Time (ns)  Num Calls  Name\n100.0  5  1  poll\n",
        NCU,
        NCU + '"0","7","mine","9.0","","sm__inst_executed_pipe_tensor.sum","","n/a"\n',
        ncu_page("mine", "us  1") + "    sm__inst_executed_pipe_tensor.sum    (!) n/a\n",
        f'{{"traceEvents": [{event("aten::mm", 9, "cpu_op")}]}}',
    ],
)
def test_a_profile_that_shows_nothing_is_unknown_with_the_command_that_settles_it(saved, content):
    found = as_json(saved(content))
    assert {found["tensor_cores"], *(kernel["tensor_cores"] for kernel in found["kernels"])} == {"unknown"}
    output = explain(saved(content)).stdout
    assert "tvmtc explain -- PROGRAM" in output
    assert ("as root" in output) == ("ERR_NVGPUCTRPERM" in content)


@pytest.mark.parametrize(
    "content",
    [
        NCU + '"0","7","a","8.6","","sm__pipe_tensor_cycles_active.sum","cycle","1,024"\n'
        '"1","7","a","8.6","","sm__pipe_tensor_cycles_active.sum","cycle","0"\n'
        '"2","7","b","8.6","","sm__pipe_tensor_cycles_active.sum","cycle","0"\n'
        '"GPU ID","GPU Name","NUMA ID"\n"1","T4","0"\n',
        ncu_page("a", "us  1")
        + " Any (sm__pipe_tensor_cycles_active.sum) cycle 9\n"
        + ncu_page("b", "us  1")
        + " sm__pipe_tensor_cycles_active.sum cycle 0\n",
        ncu_page("a", "us  1")
        + "    Tensor (All)   %   12,5\n"
        + ncu_page("b", "us  1")
        + "    Tensor (All)   %   0\n",
        'Device "Tesla V100 (0)"\n Kernel: a\n 1  tensor_precision_fu_utilization  Use  Idle (0)  Mid (4)  Low (2)\n'
        " Kernel: b\n 1  tensor_precision_fu_utilization  Use  Idle (0)  Idle (0)  Idle (0)\n",
        "Dispatch_Id,Kernel_Name,Counter_Name,Counter_Value\n1,a,SQ_INSTS_MFMA,64.0\n2,b,SQ_INSTS_MFMA,0.0\n",
        "Index,KernelName,SQ_INSTS_MFMA\n1,a,64\n2,b,0\n",
        "index,kernelname,sq_insts_mfma\n1,a,64\n2,b,0\n",
        "id,kernel name,metric name,metric unit,metric value\n1,a,tensor (int),%,4\n2,b,tensor (all),%,0\n",
    ],
)
def test_counters_in_each_layout(saved, content):
    assert verdicts(saved(content)) == {"a": ("yes", "counter"), "b": ("no", "counter")}


@pytest.mark.parametrize(
    "content",
    [
        f"{SGEMM}\n{OWN}\n{SGEMM}\n",
        f"Here are my kernels:\n\n- `{SGEMM}`\n- `{OWN}`\n- `{SGEMM}`\nThanks\n",
        f"      2 {SGEMM}\n      1 {OWN}\n",
        "".join(f"kernel 0 - {name} - #thread-blocks 8, kernel instructions 9\n" for name in (SGEMM, OWN, SGEMM)),
        "".join(f'==PROF== Profiling "{name}" - 0: 0%....100% - 1 pass\n' for name in (SGEMM, OWN, SGEMM)),
    ],
)
def test_lists_of_names(saved, content):
    assert summary(saved(content)) == [(SGEMM, "no", 2, None), (OWN, "unknown", 1, None)]


def test_a_table_that_leaves_kernels_out_is_never_a_no(saved):
    row = f"{SGEMM}  0.00%  0.000us  0.00%  0.000us  0.000us  1.000ms  25.00%  1.000ms  0 b  1"
    (run,) = as_json(saved(f"{TORCH}\n{row}\nSelf CUDA time total: 4.000ms\n"))["runs"]
    assert (run["tensor_cores"], run["shares"]["other_cores"]) == ("unknown", 0.25)
    assert "row_limit=-1" in run["notes"][0]


@pytest.mark.parametrize(
    ("content", "doubt"),
    [("Total Time (ms);Instances;Name\n1,234;1;a\n5;1;b\n", "1,234"), ("Total Time,Calls,Name\n5,1,a\n", "no unit")],
)
def test_times_that_could_be_read_in_two_ways_are_left_out(saved, content, doubt):
    (run,) = as_json(saved(content))["runs"]
    assert (doubt in run["notes"][0], run["time_us"]) == (True, None)


@pytest.mark.parametrize("gap", [",", "  "])
@pytest.mark.parametrize("heading", ["Total Time [ms]", "Total Time in ms", "Total Time / ms", "Total Time (msec)"])
def test_a_unit_however_it_is_written(saved, heading, gap):
    rows = [["Time (%)", heading, "Instances", "Name"], ["100.0", "1.5", "2", SGEMM]]
    assert summary(saved("\n".join(map(gap.join, rows)))) == [(SGEMM, "no", 2, 1500)]


@pytest.mark.parametrize(
    "content",
    [
        "Total Time (ticks),Instances,Name\n5,1,a\n",
        "Total Time in ticks,Instances,Name\n5,1,a\n",
        "Time (%)  Total Time [ticks]  Instances  Name\n100.0  5  1  a\n",
        "Total Time,Instances,Name\n5 ticks,1,a\n",
        '"ID","Process ID","Kernel Name","gpu__time_duration.sum"\n"","","","ticks"\n"0","7","a","5"\n',
        ncu_page("a", "ticks  5"),
    ],
)
def test_a_unit_that_is_not_understood_is_refused(saved, content):
    assert "profile.txt: 'ticks' is no unit of time" in refusal(saved(content))


@pytest.mark.parametrize("prefix", PREFIXES)
def test_a_prefix_on_each_line_changes_nothing(saved, prefix):
    for content in LAYOUTS.values():
        assert summary(saved(re.sub("(?m)^", prefix, content))) == EXPECTED, content
    assert summary(saved(f"{prefix}{SGEMM}\n{prefix}{SGEMM}\n")) == [(SGEMM, "no", 2, None)]


def test_ranks_that_print_at_once_are_kept_apart(saved):
    pages = [ncu_page(name, f"us  1\n  Tensor (All)  %  {busy}").splitlines() for name, busy in (("a", 9), ("b", 0))]
    mixed = "".join(f"0: {first}\n1: {second}\n" for first, second in zip(*pages, strict=True))
    assert [run["tensor_cores"] for run in as_json(saved(mixed))["runs"]] == ["yes", "no"]


def test_a_label_on_only_the_header_or_on_a_stray_line(saved):
    header, first, second = LAYOUTS["nsys csv"].splitlines()
    assert summary(saved(f"[rank0]: {header}\n{first}\n[rank1]: a warning\n{second}\n")) == EXPECTED


@pytest.mark.parametrize("order", list(itertools.permutations(LISTS, 2)), ids=" then ".join)
def test_each_list_in_a_paste_is_a_run(saved, order):
    runs = as_json(saved("\n".join(LISTS[kind] for kind in order)))["runs"]
    assert sorted((run["kind"], len(run["kernels"])) for run in runs) == sorted((kind, 1) for kind in order)


def test_progress_lines_are_no_run_beside_their_own_page(saved):
    assert summary(saved(LISTS["Nsight Compute"] + LAYOUTS["ncu csv"])) == EXPECTED


def test_launches_of_one_name_count_for_their_own_verdicts(saved):
    pages = [ncu_page("Kernel", f"us  {time}\n  Tensor (All)  %  {busy}") for time, busy in ((1, 9), (3, 0))]
    (run,) = as_json(saved("".join(pages)))["runs"]
    assert (run["tensor_cores"], run["shares"]["tensor_cores"], run["shares"]["other_cores"]) == ("yes", 0.25, 0.75)


@pytest.mark.parametrize("gap", [",", "  "])
@pytest.mark.parametrize(
    ("call", "instances", "answer"),
    [("cudaGraphLaunch_v10000", 3, "unknown"), ("cuGraphLaunch", 3, "unknown"), ("cuGraphLaunch", 53, "no")],
)
def test_graphs_whose_nodes_were_not_traced_leave_doubt(saved, call, instances, answer, gap):
    calls = ["Time (%),Total Time (ns),Num Calls,Name", f"90.0,900,50,{call}", "10.0,100,4,cudaLaunchKernel"]
    kernels = ["Time (%),Total Time (ns),Instances,Name", f"100.0,500,{instances},{SGEMM}"]
    for lines in (calls + kernels, kernels + calls):
        (run,) = as_json(saved("\n".join(lines).replace(",", gap)))["runs"]
        assert (run["tensor_cores"], "--cuda-graph-trace=node" in str(run["notes"])) == (answer, answer == "unknown")
    assert "If the program uses CUDA graphs" in explain(saved("\n".join(kernels))).stdout


def test_graphs_in_a_database_count_as_time_that_is_not_listed(tmp_path):
    with contextlib.closing(sqlite3.connect(path := tmp_path / "graphs.sqlite")) as base:
        base.executescript(f"""
            CREATE TABLE StringIds AS SELECT 1 id, '{SGEMM}' value;
            CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL AS SELECT 0 start, 1000 "end", 1 demangledName;
            CREATE TABLE CUPTI_ACTIVITY_KIND_GRAPH_TRACE AS SELECT 1000 start, 10000 "end";""")
    (run,) = as_json(path)["runs"]
    assert (run["tensor_cores"], run["shares"]["other_cores"]) == ("unknown", 0.1)
    assert "--cuda-graph-trace=node" in run["notes"][0]


@pytest.mark.parametrize(
    ("damage", "note"),
    [(',{"ph": "X", "name": "bad \\x"}, ' + event("late", 1), "not valid JSON"), (',{"ph": "X", "na', "breaks off")],
)
def test_a_damaged_trace_keeps_its_other_events(saved, damage, note):
    (run,) = as_json(saved(f'{{"traceEvents": [{event(SGEMM, 5)}{damage}'))["runs"]
    assert [kernel["name"] for kernel in run["kernels"]] == [SGEMM, *["late"] * ("late" in damage)]
    assert note in run["notes"][0]
    assert run["tensor_cores"] == "unknown"


def test_a_trace_is_not_held_in_memory(saved):
    padded = json.dumps({"ph": "X", "cat": "kernel", "name": SGEMM, "dur": 1, "args": {"stack": "x" * 3000}})
    path = saved('{"traceEvents": [' + ",".join([padded] * 10_000) + "]}")
    tracemalloc.start()
    (run,) = files.read(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert run.kernels[0].launches == 10_000
    assert peak < path.stat().st_size / 3


@pytest.mark.parametrize(
    ("strings", "kernels"),
    [
        ("StringIds (id, value)", "CUPTI_ACTIVITY_KIND_KERNEL (start, end, demangledName)"),
        ("StringTable (_id_, value)", "CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL (start, end, name)"),
    ],
)
def test_databases(tmp_path, strings, kernels):
    path = tmp_path / "what? #1.sqlite"
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as base:
        base.execute(f"CREATE TABLE {strings}")
        assert as_json(path)["tensor_cores"] == "unknown"
        base.execute(f"CREATE TABLE {kernels}")
        base.execute(f"INSERT INTO {strings} VALUES (1, ?), (2, ?)", (XMMA, OWN))
        base.execute(f"INSERT INTO {kernels} VALUES (5, 1000005, 1), (7, 2000007, 1), (0, 1234000, 2)")
    assert summary(path) == EXPECTED


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("Dear team,\nplease find the profile attached.\nThanks\n", "no kernels in any layout"),
        ("<!DOCTYPE html><html>", "web page"),
        (bytes(range(256)), "no GPU code"),
        (gzip.compress(LAYOUTS["trace"].encode(), mtime=0)[:-20], "damaged gzip"),
        (b"SQLite format 3\0" + bytes(200), "cannot read the database"),
        (b"NVR\0" + bytes(200), "only ncu can open"),
        ("x" * text.LINE_CHARACTERS, "a line of over"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files_get_the_cause(saved, monkeypatch, tmp_path, content, cause):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert cause in refusal(saved(content))


@settings(
    derandomize=True, max_examples=300, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(st.sampled_from(list(LAYOUTS.values())), st.data())
def test_damage_never_crashes_a_reader(saved, content, data):
    start = data.draw(st.integers(0, len(content)))
    end = data.draw(st.integers(start, len(content)))
    filling = data.draw(st.sampled_from(["", "\n", '"', ",", "1e999", "-", "9" * 400, "]", "{", "1e308"]))
    with contextlib.suppress(UserError):
        output = explain("--json", saved(content[:start] + filling + content[end:])).stdout
        assert json.loads(output, parse_constant=pytest.fail)["tensor_cores"] in ("yes", "no", "unknown")
