"""What a user of torch.compile does. On the emulator, Inductor's CPU back end runs all but our kernels."""

import contextlib
import copy
import hashlib
import os
import re
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import tvmtc.pytorch as ours
from tests.manual import pages
from tests.pytorch import user
from tests.pytorch.user import EMULATED, PLACE, capture, changes, error, exact, noise, timed
from tvmtc.pytorch import cuda, inductor, judge, settings, sites, supplier
from tvmtc.pytorch.inductor import compile_with_ours
from tvmtc.pytorch.kernel import Kernel

REDUCTIONS = (torch.ops.aten.var_mean.correction, torch.ops.aten.sum.dim_IntList)


def start(anew=False, **options):
    torch.compiler.reset()
    (user.start_anew if anew else user.start)(**options)


@contextlib.contextmanager
def watching():
    """A list that gets the batch and the pass of each kernel of ours that runs."""
    ran, call = [], Kernel.__call__

    def watched(kernel, *operands):
        ran.append((kernel.call.conv.batch, kernel.call.conv.direction))
        return call(kernel, *operands)

    with mock.patch.object(Kernel, "__call__", watched):
        yield ran


def stock_calls(sources):
    """How many convolutions, and how many backwards of one, the code leaves to PyTorch."""
    lines = [line for source in sources for line in source.splitlines() if not line.lstrip().startswith("#")]
    calls = [line.partition(" = ")[2].partition("(")[0] for line in lines]
    return calls.count("extern_kernels.convolution"), sum("convolution_b" in call for call in calls)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.main = nn.Sequential(nn.Conv2d(16, 16, 3, padding="same"), nn.BatchNorm2d(16))
        self.relu = nn.ReLU(inplace=True)
        self.main[1].running_mean.normal_()
        for tensor in (self.main[1].running_var, *self.main[1].parameters()):
            tensor.data.uniform_(0.5, 2)

    def forward(self, x):
        y = self.main(x)
        y += x
        return self.relu(y)


def compiled_block():
    """In fp32 under autocast, so that weights are cast, folded and packed."""
    start()
    model, x, found = Block().eval().to(PLACE), noise(1, 16, 6, 7, last=True), {}
    compiled = torch.compile(model, backend=ours.backend)

    def run():
        with torch.no_grad(), torch.autocast(PLACE, torch.float16):
            return compiled(x)

    def want():
        return copy.deepcopy(model).to("cpu", torch.float64)(exact(x))

    y, sources = run_and_get_code(run)
    found["first"] = error(y, want())
    for name, change in changes([*model.parameters(), model.main[1].running_mean, model.main[1].running_var]).items():
        change()
        found[name] = error(run(), want())
    ours.decisions(clear=True)
    y, replay = capture(run)
    x.copy_(noise(*x.shape))
    model.main[0].weight.data.neg_()
    replay()
    found["replayed"] = error(y, want())
    return found, stock_calls(sources), ours.decisions()


def compiled_upsampling(gradient):
    start()
    model = nn.Sequential(nn.ConvTranspose2d(8, 16, 3, 2, 1, 1), nn.BatchNorm2d(16, affine=False), nn.LeakyReLU(0.2))
    model[1].running_var.uniform_(0.5, 2)
    model = model.eval().to(PLACE, torch.float16, memory_format=torch.channels_last).requires_grad_(gradient)
    x = noise(1, 8, 4, 5, gradient=gradient)
    return step_error(torch.compile(model, backend=ours.backend), model, x), ours.decisions()


def step_error(compiled, model, x):
    """The worst of the output and of each gradient, against float64."""
    model.zero_grad()
    twin, copied, x.grad = copy.deepcopy(model).to("cpu", torch.float64), exact(x), None
    y, want = compiled(x), twin(copied)
    if y.requires_grad:
        y.backward(dy := noise(*y.shape, dtype=y.dtype))
        want.backward(exact(dy))
    pairs = zip((x, *model.parameters()), (copied, *twin.parameters()), strict=True)
    return max([error(y, want), *(error(a.grad, b.grad) for a, b in pairs if a.requires_grad)])


class Usual(nn.Module):
    """The layer of `user.usual`, whose kernels most tests share."""

    def __init__(self, checkpointed=False):
        super().__init__()
        self.conv, self._checkpointed = nn.Conv2d(16, 24, 3, **user.USUAL), checkpointed
        self.to(PLACE, torch.float16, memory_format=torch.channels_last)

    def body(self, x):
        return self.conv(x).tanh()

    def forward(self, x):
        return checkpoint(self.body, x, use_reentrant=False) if self._checkpointed else self.body(x)


def usual_input(batch=2, height=7):
    return noise(batch, 16, height, 6, last=True, gradient=True)


def trained(winners, checkpointed=False, mode=None):
    """When our kernels win only those passes: the error, what ran in the last step, and what is PyTorch's."""
    start(anew=True, race=True)
    model = Usual(checkpointed)
    compiled = torch.compile(model, backend=ours.backend, fullgraph=True, mode=mode)
    with mock.patch.object(cuda, "benchmark", lambda x: timed(5 if x[0].func.call.conv.direction in winners else 7, 6)):
        worst, sources = run_and_get_code(step_error, compiled, model, usual_input())
    with watching() as ran:
        for _ in range(4 if mode else 1):
            ran.clear()
            model.conv.weight.data.neg_()
            worst = max(worst, step_error(compiled, model, usual_input()))
    return worst, [direction for _, direction in ran], stock_calls(sources), ours.decisions()


class Residual(nn.Module):
    """The gradient of `second`'s output gains the shortcut's. All convolutions are alike, and share their kernels."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.Conv2d(16, 16, 1, bias=False) for _ in range(3))
        self.norms = nn.ModuleList(nn.BatchNorm2d(16) for _ in range(2))
        self.to(PLACE, memory_format=torch.channels_last)

    def forward(self, x):
        x = self.norms[0](self.first(x)).relu()
        return self.third(self.norms[1](self.second(x)).relu()) + x


def trained_with_norms(sums_win):
    """The worst difference from eager's results, gradients and running statistics, the decisions, and how many
    reductions are left to Inductor.
    """
    start(anew=True, race=True)
    model, x = Residual(), noise(3, 16, 7, 6, last=True) + 3
    twin, dy, results, left = copy.deepcopy(model), noise(3, 16, 7, 6, last=True), [], []

    def count(graph, compilation):
        left.extend(node for node in graph.nodes if node.target in REDUCTIONS and node.users)

    def step(function, owner):
        with torch.autocast(PLACE, torch.float16):
            (y := function(x)).backward(dy)
        results.append([y, *(each.grad for each in owner.parameters()), *owner.buffers()])

    with (
        mock.patch.object(cuda, "benchmark", lambda x: timed(5 if sums_win and x[0].func.call.sums else 7, 6)),
        mock.patch.object(inductor, "PASSES", (*inductor.PASSES, count)),
    ):
        step(torch.compile(model, backend=ours.backend, fullgraph=True), model)
    step(twin, twin)
    return max(error(got, exact(want)) for got, want in zip(*results, strict=True)), ours.decisions(), len(left)


def of_dynamic_sizes():
    """For each size of input: the error, and what ran."""
    start()
    model, found = Usual(), []
    compiled = torch.compile(model, backend=ours.backend, dynamic=True)
    with mock.patch.object(sites, "MOST_BATCHES", 2):
        for sizes in ((2, 7), (3, 7), (4, 7), (2, 9)):
            step_error(compiled, model, usual_input(*sizes))
            with watching() as ran:
                found.append((step_error(compiled, model, usual_input(*sizes)), sorted(ran)))
    return found, ours.decisions()


def in_data_parallel():
    """With a group of one process that sends nothing. The last layer fills a bucket, so Dynamo splits the graph."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    start()
    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        model = nn.Sequential(Usual(), nn.Flatten(), nn.Linear(24 * 4 * 3, 2048).to(PLACE, torch.float16))
        (parallel := DistributedDataParallel(model, bucket_cap_mb=1)).register_comm_hook(None, noop_hook)
        compiled = torch.compile(parallel, backend=ours.backend)
        return step_error(compiled, model, usual_input()), ours.decisions()
    finally:
        torch.distributed.destroy_process_group()


def as_one_of_two_ranks(rank, file):
    """Each has its own sample and loss, and must end with the mean of both gradients."""
    start()
    torch.distributed.init_process_group("gloo", f"file://{file}", rank=rank, world_size=2)
    try:
        model, inputs = Usual(), [usual_input() + each for each in range(2)]
        twin = copy.deepcopy(model).to("cpu", torch.float64)
        parallel = DistributedDataParallel(model)  # its hooks last only as long as it does
        y = torch.compile(parallel, backend=ours.backend)(inputs[rank])
        gradients = [noise(*y.shape) for _ in inputs]
        y.backward(gradients[rank])
        for x, dy in zip(inputs, gradients, strict=True):
            twin(exact(x.detach())).backward(exact(dy) / 2)
        pairs = zip(model.parameters(), twin.parameters(), strict=True)
        return max(error(a.grad, b.grad) for a, b in pairs), ours.decisions()
    finally:
        torch.distributed.destroy_process_group()


def under_the_tf32_switch():
    """One compiled layer, with the switch on and then off: the error, and the type of what ran."""
    start()
    model, x, found = nn.Conv1d(4, 8, 3, bias=False).to(PLACE).requires_grad_(False), noise(1, 4, 20).float(), []
    compiled = torch.compile(model, backend=ours.backend)
    for torch.backends.cudnn.allow_tf32 in (True, False):
        found.append((step_error(compiled, model, x), ours.decisions()[-1].workload.dtype))
    return found


def in_a_process(first):
    """The digest of a step's results, the decisions, and Inductor's cache hits. Only the first may decide."""
    start(anew=first, race=True)
    model, x = Usual(), usual_input()
    counters.clear()
    with contextlib.ExitStack() as stack:
        if EMULATED:
            stack.enter_context(mock.patch.object(cuda, "benchmark", lambda calls: timed(5, 6)))
        for owner, name in () if first else ((supplier.Supplier, "supply"), (judge, "_checked")):
            stack.enter_context(mock.patch.object(owner, name, side_effect=AssertionError))
        (y := torch.compile(model, backend=ours.backend)(x)).square().sum().backward()
    results = b"".join(each.detach().cpu().numpy().tobytes() for each in (y, x.grad, model.conv.weight.grad))
    return hashlib.sha256(results).hexdigest(), ours.decisions(), counters["inductor"]["fxgraph_cache_hit"]


def after_a_mishap():
    """Who runs the layer when the check runs out of memory, and then at a new start."""
    found = []
    for mishap in (torch.OutOfMemoryError(), None):
        start(anew=bool(mishap))
        judge.judge_for.cache_clear()
        with mock.patch.object(judge, "_noise", side_effect=mishap or judge._noise):
            torch.compile(Usual(), backend=ours.backend)(usual_input())
        found += ours.decisions()
    return found


def frozen():
    """Inductor has made constants of the weights, and folded the norm in."""
    start()
    model, x = Block().eval().to(PLACE, torch.float16), noise(1, 16, 6, 7, last=True)
    want = copy.deepcopy(model).to("cpu", torch.float64)(exact(x))

    def backend(module, inputs):
        return compile_with_ours(module, inputs, settings.current(), {})

    with torch.no_grad(), torch._inductor.config.patch(freezing=True), torch.backends.mkldnn.flags(enabled=False):
        return error(torch.compile(model, backend=backend)(x), want), ours.decisions()


def following_the_manual(folder):
    """The decisions of its first example, and the checks of its exported module."""
    start(anew=True)
    x, w = noise(1, 16, 4, 4, last=True), noise(16, 16, 1, 1, last=True)
    scope = {"model": nn.Conv2d(16, 16, 1, bias=False).half(), "x": x, "w": w, "bias": None}
    texts = [*(text for _, text in pages.blocks("pytorch")), pages.block_with("explain", "record_shapes")]
    before = Path.cwd()
    os.chdir(folder)
    try:
        (folder / "run").mkdir()
        for text in texts:
            exec(re.sub(r'(to|autocast)\("cuda"', rf'\1("{PLACE}"', text).replace("bfloat16", "float16"), scope)
        return ours.decisions(), scope["checks"]
    finally:
        os.chdir(before)
        start()
