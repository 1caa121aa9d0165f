"""Our kernels inside Inductor, on the emulator and on a GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("torch")

PASSES = ("fwd", "dgrad", "wgrad")


def running(decisions):
    return [(x.workload.direction, x.runs_on) for x in decisions]


def test_a_block_is_one_kernel_that_follows_its_weights_even_in_a_graph(compiler):
    errors, left, decisions = compiler("compiled_block")
    assert max(errors.values()) < 4e-3, errors
    assert left == (0, 0)
    assert [(x.layer, x.runs_on) for x in decisions] == [("main.0", "tvmtc")]
    assert decisions[0].shape == "1x6x7x16->16 3x3 fp16 bias+residual+relu"


@pytest.mark.parametrize(("winners", "left"), [(PASSES, (0, 0)), (("wgrad",), (1, 1)), ((), (1, 1))])
def test_each_pass_of_training_goes_to_whoever_is_quicker(compiler, device, winners, left):
    error, ran, found, decisions = compiler("trained", winners)
    assert error < 1e-2
    assert sorted(ran) == sorted(winners)
    # On the CPU, the bias has its gradient from the convolution's backward.
    assert found == left or ("TVMTC_EMULATOR" in device and found == (left[0], 1))
    assert running(decisions) == [(x, "tvmtc" if x in winners else "pytorch") for x in PASSES]
    assert {x.layer for x in decisions} == {"conv"}


@pytest.mark.parametrize("sums_win", [True, False])
def test_convolutions_give_their_batch_norms_sums_where_that_is_quicker(compiler, sums_win):
    error, decisions, reductions = compiler("trained_with_norms", sums_win)
    assert error < 1e-2
    ours = {(x.layer, x.workload.direction) for x in decisions if x.runs_on == "tvmtc" and "sums" in x.shape}
    assert ours == (
        {("first", "fwd"), ("second", "fwd"), ("second", "dgrad"), ("third", "dgrad")} if sums_win else set()
    )
    assert reductions == (0 if sums_win else 6)


def test_a_checkpoint_computes_again_on_our_kernel(compiler):
    error, ran, _, _ = compiler("trained", PASSES, True)
    assert error < 1e-2
    assert sorted(ran) == ["dgrad", "fwd", "fwd", "wgrad"]


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["gpu"], indirect=True)
@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_inductors_cuda_graphs_replay_our_kernels(compiler, mode):
    error, ran, left, _ = compiler("trained", PASSES, False, mode)
    assert error < 1e-2
    assert (ran, left) == ([], (0, 0))


@pytest.mark.parametrize("gradient", [False, True])
def test_a_transposed_layer(compiler, gradient):
    error, decisions = compiler("compiled_upsampling", gradient)
    assert error < 4e-3
    assert running(decisions) == [(x, "tvmtc") for x in ("fwd", "fwd", "wgrad")[: 3 if gradient else 1]]
    assert [x.workload.transposed for x in decisions] == [True, False, False][: len(decisions)]
    assert decisions[0].workload.fused_text == "bias" + "+leaky_relu" * (not gradient)


def test_a_few_batch_sizes_get_kernels_and_other_sizes_go_to_pytorch(compiler):
    found, decisions = compiler("of_dynamic_sizes")
    assert max(error for error, _ in found) < 1e-2
    assert [ran for _, ran in found] == [*([(batch, x) for x in sorted(PASSES)] for batch in (2, 3)), [], []]
    reasons = {x.shape: x.reason for x in decisions}
    assert "first 2 batch sizes" in reasons["x 4x16x7x6 wgrad"] and "size of image" in reasons["x 2x16x9x6 fwd"]


def test_distributed_data_parallel(compiler):
    error, decisions = compiler("in_data_parallel")
    assert error < 1e-2
    assert running(decisions) == [(x, "tvmtc") for x in PASSES]


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["gpu"], indirect=True)
def test_two_processes_average_their_gradients(compiler, device, worker_in, tmp_path):
    ranks = compiler, worker_in("tests.pytorch.compiler", device)
    with ThreadPoolExecutor() as threads:
        for error, decisions in threads.map(lambda at: ranks[at]("as_one_of_two_ranks", at, tmp_path / "f"), (0, 1)):
            assert error < 1e-2
            assert running(decisions) == [(x, "tvmtc") for x in PASSES]


def test_a_compiled_layer_follows_the_tf32_switch(compiler):
    (rough, first), (fine, second) = compiler("under_the_tf32_switch")
    assert (first, second) == ("tf32", "float32")
    assert rough < 2e-3 and fine < 1e-5


def test_a_second_process_decides_nothing_and_gives_the_same_bits(compiler, device, worker_in):
    bits, decisions, hits = compiler("in_a_process", True)
    assert (len(decisions), hits) == (3, 0)
    assert worker_in("tests.pytorch.compiler", device)("in_a_process", False) == (bits, decisions, 2)


def test_a_mishap_is_not_kept(compiler):
    first, second = compiler("after_a_mishap")
    assert (first.runs_on, second.runs_on) == ("pytorch", "tvmtc")
    assert "too little free memory" in first.reason


def test_a_layer_whose_weights_inductor_has_frozen(compiler):
    error, (decision,) = compiler("frozen")
    assert error < 4e-3
    assert (decision.runs_on, decision.workload.fused_text) == ("tvmtc", "bias+residual+relu")


def test_the_manuals_examples(compiler, tmp_path):
    decisions, checks = compiler("following_the_manual", tmp_path)
    assert running(decisions) == [(x, "tvmtc") for x in ("fwd", "wgrad", "fwd")]
    assert [each.passed for each in checks] == [True]
    assert "Input Dims" in (tmp_path / "trace.json").read_text()
