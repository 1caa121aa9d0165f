"""The reader of PyTorch's programs, against PyTorch itself."""

import io
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest

import tvmtc
from tests.graph import on_cpu
from tvmtc.graph import reference
from tvmtc.graph.load import load_model, traced
from tvmtc.graph.plan import plan
from tvmtc.precision.agreement import FLOAT_TOLERANCE, error_of

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


class After(nn.Module):
    """A function of a convolution's result."""

    def __init__(self, function):
        super().__init__()
        self.conv, self.function = nn.Conv2d(3, 4, 1), function

    def forward(self, x):
        return self.function(self.conv(x))


def image(batch=2):
    return torch.randn(batch, 3, 6, 8, generator=torch.Generator().manual_seed(1)) * 3


def randomized(module):
    torch.manual_seed(0)
    for x in module.state_dict().values():
        x.copy_(torch.rand(x.shape) + 0.2)
    return module


def through_views(x):
    a, b = x[:, :2], x[:, 2:]
    before = a + 1
    a.sigmoid_()
    x[..., 1::2] *= 2
    x[0, 3] = x[1, 2].flip(0)
    x.permute(0, 2, 3, 1).add_(torch.arange(4))
    b[:, :, :2] = 0.5
    return before, a, b, x


def without_gradients(x):
    with torch.no_grad():
        return x.clamp(max=float("inf")) * torch.tensor([2.0])


ACTIVATIONS = [nn.ReLU(True), nn.ReLU6(), nn.SiLU(True), nn.Hardswish(), nn.Hardsigmoid(), nn.GELU(), nn.GELU("tanh")]
ACTIVATIONS += [nn.Mish(), nn.ELU(0.5), nn.SELU(), nn.CELU(2), nn.LeakyReLU(0.3), nn.Softplus(2, 3), nn.Softsign()]
ACTIVATIONS += [nn.GLU(1), nn.LogSigmoid(), nn.Hardtanh(-2, 1), nn.Softmax(1), nn.LogSoftmax(-1), nn.Threshold(1, 5)]
ATTEND = F.scaled_dot_product_attention
CASES = {
    "activations": lambda x: [each(x + 0) for each in ACTIVATIONS],
    "arithmetic": lambda x: (2 - x, 3 / x, x.add(x, alpha=2), x**2, x.abs() ** 0.5, x // 2, x % 3, 2**x, x.round()),
    "integers": lambda x: (
        n := x.long(),
        n / 2,
        n // 2,
        n * 0.5,
        n.div(3, rounding_mode="trunc"),
        ~n,
        n > 0.5,
        n.sum(),
    ),
    "masks": lambda x: (m := x > 0, ~m & (x < -1) | (x > 2), x.masked_fill(m, 7), torch.where(m, x, 0.0), m.any(1)),
    "reductions": lambda x: (x.sum(1), x.mean(), x.amax((1, 3)), x.var(1), x.std(2, False), x.norm(dim=1), x.max()),
    "extremes": lambda x: (*x.max(1), *x.min(-1, True), x.argmax(), x.argmin(2), x.logsumexp(1), F.normalize(x)),
    "views": lambda x: (x.flatten(1).t(), x[:, -1, None, 1:5:2], *x.unbind(0), x.roll(2, 3), x.repeat(2, 1, 2, 1, 1)),
    "joins": lambda x: (torch.stack([x, -x], 2), torch.cat([x, x.long()], 1), *x.split(3, 1), x[:, [3, 0]], x.tril()),
    "shuffles": lambda x: (
        F.pixel_shuffle(x, 2),
        F.pixel_unshuffle(x, 2),
        F.channel_shuffle(x, 2),
        x[:, :1].expand_as(x),
    ),
    "pads": lambda x: [F.pad(x, (1, 2, 2, 0), mode) for mode in ("constant", "reflect", "replicate", "circular")],
    "constants": lambda x: (x + torch.linspace(0, 1, 8).cumsum(0), x.new_ones(3) + x[..., :3], torch.zeros_like(x) - x),
    "pools": lambda x: (
        *(F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.max_pool2d(x, 2, 1, dilation=2), F.max_pool1d(x[0], 2)),
        *(F.avg_pool2d(x, 3, 2, 1, True), F.avg_pool2d(x, 3, 1, 1, count_include_pad=False), F.avg_pool3d(x, 2)),
        *(F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool2d(x, (3, 2)), F.adaptive_max_pool2d(x, 2)),
    ),
    "resizing": lambda x: (
        *(F.interpolate(x, scale_factor=1.7, mode=mode) for mode in ("nearest", "nearest-exact", "bilinear")),
        *(F.interpolate(x, (9, 5), mode="bilinear", align_corners=corners) for corners in (False, True)),
        *(F.interpolate(x[0], 11, mode="linear"), F.interpolate(x[None], scale_factor=2, mode="trilinear")),
    ),
    "attention": lambda x: (
        *(ATTEND(x, -x, x), ATTEND(x, x, x, is_causal=True, scale=0.1), ATTEND(x, x, x, x[..., :6])),
        *(ATTEND(x, x, x, x[..., :6] > 1), ATTEND(x, x[:, :2], x[:, 2:], enable_gqa=True)),
    ),
    "products": lambda x: (
        x @ x.mT,
        torch.einsum("nchw,ndhw->ncd", x, x),
        x[0, 0].addmm(x[0, 1, :, :6], x[1, 0], beta=2),
    ),
    "positions": lambda x: (
        x[:, [[-1], [2]], [0, -2, 3]],
        x[[1, -2], [0, 3], [5, -1]],
        F.embedding(x.argmax(1), x[0, 0]),
    ),
    "in place": through_views,
    "no_grad": without_gradients,
    "norms": randomized(
        nn.Sequential(
            *(nn.BatchNorm2d(4), nn.PReLU(4), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True), nn.Dropout2d()),
            *(nn.InstanceNorm2d(4, track_running_stats=True), nn.LayerNorm([6, 8]), nn.RMSNorm(8)),
        )
    ),
    "layers": nn.Sequential(
        *(nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), nn.Conv2d(6, 4, (2, 3), padding="same", dilation=2)),
        *(nn.Conv2d(4, 2, 3, 2, 1, padding_mode="reflect"), nn.Conv3d(2, 2, 1), nn.Flatten(2)),
        *(nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 5, 3)), nn.Linear(15, 16)),
        nn.TransformerEncoderLayer(16, 2, 8, batch_first=True),
    ),
}


def assert_agrees(graph, module, x):
    want = module(x)
    want = want if isinstance(want, tuple | list) else [want]
    for at, (ours, theirs) in enumerate(zip(reference.run(graph, {"x": x.numpy()}), want, strict=True)):
        np.testing.assert_allclose(ours, theirs.detach().numpy(), 2e-4, 2e-4, err_msg=f"output {at}", strict=True)


@pytest.mark.parametrize("case", CASES)
def test_operators_agree_with_pytorch(case):
    torch.manual_seed(0)
    module = After(CASES[case]).eval()
    assert_agrees(tvmtc.tasks(module, example_inputs=image()).graph, module, image())


def of_sizes(x):
    small, tokens = F.max_pool2d(x, 3, 2, 1, ceil_mode=True).relu_(), x.flatten(2).mT
    joined = torch.cat([x, F.interpolate(x[..., ::2], scale_factor=(1, 2))], 1)
    scaled = x.roll(1, 2) / x.shape[2] ** 0.5 + torch.arange(x.shape[3]) / x.shape[3]
    return F.interpolate(small, x.shape[2:], mode="bilinear"), joined, scaled, tokens.var(1), F.group_norm(x, 2)


def test_a_module_over_a_range():
    module = After(of_sizes).eval()
    model = load_model(traced(module, image(), input_shapes=["2,3,4..11,5..15"]))
    assert [(x.least, x.most, x.step) for x in model.symbols] == [(4, 11, 1), (6, 14, 2)]
    planned = plan(model)
    for x in (torch.randn(2, 3, *size) for size in ((4, 6), (11, 14), (7, 10))):
        for ours, theirs in zip(on_cpu.run(planned, {"x": x.numpy()}).values(), module(x), strict=True):
            np.testing.assert_allclose(ours, theirs.detach().numpy(), 0.01, 0.01, strict=True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x * 2 if x.shape[2] % 5 == 1 else x, "trace it the same way"),
        (lambda x: x * 2 if x.shape[2] < 9 else x, "exported for 2 to 8"),
        (lambda x: x * len(x[0, 0]), "cannot export After for that range"),
        (lambda x: [x[:, :2].relu_(), x], "writes into a part"),
    ],
)
def test_what_holds_for_a_part_of_the_range_is_refused(function, message):
    with pytest.raises(tvmtc.UserError, match=message):
        plan(load_model(traced(After(function), image(), input_shapes=["2,3,4..11,8"])))


def saved(path, module, **options):
    torch.export.save(torch.export.export(module.eval(), (image(),), **options), path)
    return path


def changed(path, change):
    """`change` gets the files by their names without the top folder."""
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old, zipfile.ZipFile(path, "w") as new:
        files = {name.partition("/")[2]: old.read(name) for name in old.namelist()}
        for name, content in (files | change(files)).items():
            new.writestr(f"m/{name}", content)
    return path


@pytest.mark.parametrize("case", ["norms", "layers", "in place", "no_grad"])
def test_a_program_as_its_user_saved_it(tmp_path, case):
    module = (
        After(CASES[case]).eval().to(memory_format=torch.preserve_format if case == "layers" else torch.channels_last)
    )
    assert_agrees(tvmtc.tasks(saved(tmp_path / "m.pt2", module)).graph, module, image())


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_weights_may_be_views_on_any_device_and_are_left_as_they_were(place):
    module, memory = After(F.relu).to(place), torch.randn(8, 5, 1, 1, device=place)
    module.conv.weight = weight = nn.Parameter(memory[1::2, 2:])
    graph = tvmtc.tasks(module, example_inputs=image().to(place)).graph
    assert module.conv.weight is weight and weight.data_ptr() == memory[1, 2].data_ptr()
    assert_agrees(graph, module.cpu(), image())


def test_a_decomposed_program(tmp_path):
    module = After(
        nn.Sequential(nn.BatchNorm2d(4), nn.Hardswish(), nn.MaxPool2d(2), nn.GroupNorm(2, 4), nn.Linear(4, 2))
    )
    program = torch.export.export(module.eval(), (image(),)).run_decompositions()
    assert_agrees(tvmtc.tasks(program).graph, module, image())


def test_dynamic_sizes(tmp_path):
    module, dims = After(lambda x: x.reshape(x.shape[0], 2, x.shape[3] * 12)), torch.export.Dim
    path = saved(tmp_path / "model.bin", module, dynamic_shapes=[{0: dims("n"), 3: dims("w", min=4, max=32)}])
    with pytest.raises(tvmtc.UserError, match="dynamic sizes"):
        tvmtc.tasks(path)
    with pytest.raises(tvmtc.UserError, match="is 40, and it was exported for 4 to 32"):
        tvmtc.tasks(path, input_shapes=(1, 3, 6, 40))
    assert_agrees(tvmtc.tasks(path, input_shapes=(3, 3, 6, 10)).graph, module, torch.randn(3, 3, 6, 10))


def test_layers_have_their_modules_paths_and_their_epilogues():
    block = nn.Sequential(
        nn.Conv2d(4, 4, 3, bias=False), nn.BatchNorm2d(4), nn.SiLU(True), nn.Flatten(), nn.Linear(96, 5)
    )
    network = tvmtc.tasks(
        After(block).eval().half(), example_inputs={"x": image(1).half()}, batch=8, layers="function.*"
    )
    found = [(x.name, x.kind, x.workload.batch, x.workload.dtype, x.workload.activation) for x in network.layers]
    assert found == [("function.0", "conv", 8, "float16", "silu"), ("function.4", "dense", 8, "float16", "none")]


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        return x + self.calls.add_(1)


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda x: x.sort(1)[0], "aten.sort 'getitem' is not supported"),
        (lambda x: x + torch.randn(8), "aten.randn .* is not supported"),
        (lambda x: F.dropout(x, 0.5), "aten.dropout"),
        (lambda x: F.max_pool2d(x, 2, return_indices=True)[1], "only its first output"),
        (lambda x: F.avg_pool2d(x, 2, divisor_override=3), "divisor_override"),
        (lambda x: x.view(torch.int32), "aten.view.dtype"),
        (lambda x: x[x > 0], "cannot be traced"),
        (Counter(), "changes its own buffers"),
    ],
)
def test_what_is_not_understood_is_refused(function, problem):
    with pytest.raises(tvmtc.UserError, match=problem):
        plan(tvmtc.tasks(After(function), example_inputs=image()))


def test_wrong_calls():
    for source, examples, problem in [
        (After(nn.BatchNorm2d(4)), image(), "training mode"),
        (After(F.relu), None, "inputs are unknown"),
        (After(F.relu), torch.ones(5), "PyTorch cannot export After"),
        ("resnet50", image(), "is for an nn.Module"),
    ]:
        with pytest.raises(tvmtc.UserError, match=problem):
            tvmtc.tasks(source, example_inputs=examples)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_no_code_of_the_file_runs(tmp_path):
    mark, config, program = tmp_path / "ran", "data/weights/model_weights_config.json", "models/model.json"
    payload = pickle.dumps(Touch(mark))

    def file(change):
        return changed(saved(tmp_path / "m.pt2", After(F.relu)), change)

    assert tvmtc.tasks(file(lambda files: {"data/sample_inputs/model.pt": payload})).layers

    def pickled_weights(files):
        return {config: files[config].replace(b'pickle": false', b'pickle": true'), "data/weights/weight_0": payload}

    with pytest.raises(tvmtc.UserError, match="unpickles nothing"):
        tvmtc.tasks(file(pickled_weights))

    def calling(target):
        def change(files):
            stored = json.loads(files[program])
            node = stored["graph_module"]["graph"]["nodes"][-1]
            node["target"] = target
            node["inputs"].append({"name": "filename", "arg": {"as_string": str(mark)}, "kind": 1})
            return {program: json.dumps(stored)}

        return change

    for target in ("torch.save", "torch.ops.aten.save.default"):
        with pytest.raises(tvmtc.UserError, match=r"save .* is not supported"):
            plan(tvmtc.tasks(file(calling(target))))
    assert not mark.exists()


def test_damaged_files(tmp_path):
    path = saved(tmp_path / "m.pt2", After(F.relu))
    whole = path.read_bytes()
    with pytest.raises(tvmtc.UserError, match="cannot be read"):
        reference.run(tvmtc.tasks(changed(path, lambda _: {"data/weights/weight_0": b"1234"})).graph, {"x": image()})
    with pytest.raises(tvmtc.UserError, match="damaged"):
        tvmtc.tasks(changed(path, lambda _: {"models/model.json": b"{}"}))
    path.write_bytes(whole[:1000])
    with pytest.raises(tvmtc.UserError, match="cut off"):
        tvmtc.tasks(path)
    torch.save(After(F.relu).state_dict(), path)
    with pytest.raises(tvmtc.UserError, match="checkpoint"):
        tvmtc.tasks(path)


def test_a_pretrained_model_from_hugging_face():
    transformers = pytest.importorskip("transformers")
    try:
        module = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    except Exception as error:  # each client has its own for a hub that it cannot reach
        pytest.skip(f"the model cannot be had: {error}")
    x = torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    model = tvmtc.tasks(module, example_inputs={"pixel_values": x})
    assert (len(model.nodes), model.layers[0].name) == (54, "resnet.embedder.embedder.convolution")
    got = on_cpu.run(plan(model), {"pixel_values": x.numpy()})["output"]
    assert error_of(got, module(x).logits.detach().numpy(), False) < FLOAT_TOLERANCE
