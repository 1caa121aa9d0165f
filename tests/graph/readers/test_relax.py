import numpy as np
import pytest

from tests.exporting.models import weights
from tvmtc.compat.core import topi, tvm
from tvmtc.compat.relax import relax
from tvmtc.graph import reference
from tvmtc.graph.model import layer_nodes, prepare
from tvmtc.graph.readers.relax.reader import read

op = relax.op

UNOPTIMISED = tvm.target.Target({"kind": "llvm", "opt-level": 0})


def mish(y):
    return op.multiply(y, op.tanh(op.log(op.add(op.exp(y), relax.const(1.0)))))


def function_with(activation, data_layout, kernel_layout):
    shape, w = {"N": 2, "C": 4, "H": 5, "W": 6}, weights(8, 4, 3, 2).transpose(["OIHW".index(x) for x in kernel_layout])
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType([shape[x] for x in data_layout], "float32"))
    with builder.function("main", [x]):
        y = op.nn.conv2d(
            x, relax.const(w.copy()), padding=(1, 0, 2, 1), data_layout=data_layout, kernel_layout=kernel_layout
        )
        bias = relax.const(weights(8).reshape([-1 if x == "C" else 1 for x in data_layout]))
        builder.emit_func_output(activation(builder.emit(op.add(y, bias))))
    return builder.get()


@pytest.mark.parametrize(
    ("activation", "layouts", "text"),
    [
        (op.nn.gelu, ("NCHW", "OIHW"), "bias+gelu"),
        (op.nn.gelu_tanh, ("NHWC", "HWIO"), "bias+gelu_tanh"),
        (mish, ("NHWC", "OHWI"), "bias+mish"),
        (lambda y: op.clip(y, 0.0, 6.0), ("NCHW", "HWIO"), "bias+relu6"),
        (op.nn.relu, ("HWNC", "OIHW"), ""),
    ],
)
def test_a_function_is_read_as_tvm_computes_it(activation, layouts, text):
    module = function_with(activation, *layouts)
    graph = prepare(read(module))
    assert [node["conv"].fused_text for node in layer_nodes(graph).values()] == [text]
    x = np.random.default_rng(0).standard_normal(graph.inputs[0].shape).astype("f4")
    want = relax.VirtualMachine(tvm.compile(module, UNOPTIMISED), tvm.cpu())["main"](tvm.runtime.tensor(x)).numpy()
    np.testing.assert_allclose(reference.run(graph, {graph.inputs[0]["name"]: x})[0], want, atol=1e-5)


def module_of(body, shapes, dtype="float32"):
    builder = relax.BlockBuilder()
    inputs = [relax.Var(f"x{at}", relax.TensorType(shape, dtype)) for at, shape in enumerate(shapes)]
    with builder.function("main", inputs):
        builder.emit_func_output(body(*inputs))
    return builder.get()


def emit_te(*arguments):
    return relax.BlockBuilder.current().emit_te(*arguments)


def resizing(method, convention, rounding=""):
    ways = {"method": method, "coordinate_transformation_mode": convention, "rounding_method": rounding}
    return lambda x: op.image.resize2d(x, (14, 4), **ways), X


def batch_norm(**settings):
    return lambda x, g, b, m, v: nn.batch_norm(x, g, b, m, op.exp(v), axis=1, **settings), X, *[(4,)] * 4


nn, X = op.nn, (2, 4, 7, 6)
#: A function of tensors, and their shapes.
CASES = {
    "conv1d": (lambda x, w: nn.conv1d(x, w, 2, (1, 2), 2, groups=2), (2, 4, 9), (6, 2, 3)),
    "conv3d": (lambda x, w: nn.conv3d(x, w, padding=(1, 0, 1, 0, 1, 2)), (1, 2, 3, 4, 5), (3, 2, 2, 2, 2)),
    "transposed": (lambda x, w: nn.conv2d_transpose(x, w, (2, 3), (1, 0, 2, 1), (1, 2), groups=2), X, (4, 3, 3, 4)),
    "transposed, dilated": (lambda x, w: nn.conv2d_transpose(x, w, 2, dilation=2), X, (4, 3, 3, 2)),
    "transposed 1d": (lambda x, w: nn.conv1d_transpose(x, w, 2, 1), (2, 4, 9), (4, 3, 3)),
    "linear": (op.linear, X, (5, 6), (5,)),
    "stacks": (op.matmul, X, (4, 6, 3)),
    "vector": (op.matmul, (6,), (6, 3)),
    "max pool": (lambda x: nn.max_pool2d(x, 3, 2, 1, ceil_mode=True), X),
    "dilated pool": (lambda x: nn.max_pool2d(x, 2, 1, dilation=2, layout="NHWC"), X),
    "mean pool": (lambda x: nn.avg_pool2d(x, 3, 2, (1, 0, 1, 2)), X),
    "counted pool": (lambda x: nn.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=True), X),
    "1d pool": (lambda x: nn.avg_pool1d(x, 3, 2, 1), (2, 4, 9)),
    "adaptive": (lambda x: [nn.adaptive_avg_pool2d(x, size) for size in ((1, 1), (7, 2), None)], X),
    "shapes": (lambda x: [op.reshape(x, (8, -1)), op.flatten(x), op.squeeze(op.expand_dims(x, [1, -1]), 1)], X),
    "orders": (lambda x: [op.permute_dims(x), op.permute_dims(x, [0, -1, 1, 2]), op.broadcast_to(x, (3, *X))], X),
    "batch norm": batch_norm(training=False),
    "batch norm, bare": batch_norm(training=False, center=False, scale=False, epsilon=0.5),
    "batch norm, training": batch_norm(),
    "layer norm": (lambda x, g, b: nn.layer_norm(x, g, b, [-2, -1], 0.1), X, (7, 6), (7, 6)),
    "layer norm, bare": (lambda x, g, b: nn.layer_norm(x, g, b, [1], center=False, scale=False), X, (4,), (4,)),
    "rms norm": (lambda x, g: nn.rms_norm(x, g, -1), X, (6,)),
    "group norm": (lambda x, g, b: nn.group_norm(x, g, b, 2, 1, [2, 3], scale=False), X, (4,), (4,)),
    "group norm, last": (lambda x, g, b: nn.group_norm(x, g, b, 3, -1, [1, 2]), X, (6,), (6,)),
    "softmax": (lambda x: [nn.softmax(x, 1), nn.log_softmax(x)], X),
    "reductions": (lambda x: [op.mean(x, [2, -1]), op.sum(x), op.max(x, 1, True), op.min(x, 0), op.prod(x, 3)], X),
    "concat": (lambda x, y: op.concat([x, y, x], -2), X, (2, 4, 3, 6)),
    "split": (lambda x: [op.split(x, 3, 2), op.split(x, [1, 4], -1)[1]], X),
    "slices": (
        lambda x: [op.strided_slice(x, [2, -1], [1, 5], [99, -9], [2, -2]), op.strided_slice(x, [1], [1], [-1])],
        X,
    ),
    "pads": (
        lambda x: [
            nn.pad(x, [0, 0, 1, 0, 2, 3, 0, 1], how, 1.5) for how in ("constant", "reflect", "replicate", "circular")
        ],
        X,
    ),
    "nearest": resizing("nearest_neighbor", "asymmetric"),
    "nearest, rounded": resizing("nearest_neighbor", "asymmetric", "round"),
    "nearest, centred": resizing("nearest_neighbor", "half_pixel", "round_prefer_floor"),
    "bilinear": resizing("linear", "half_pixel"),
    "bilinear, corners": resizing("linear", "align_corners"),
    "element-wise": (lambda x, a: op.where(op.less(x, nn.dropout(x)[1]), nn.prelu(x, a), op.round(x)), X, (4,)),
    "tensor expression": (lambda x, w: emit_te(topi.nn.conv2d_nchw, x, w, 1, 1, 1), X, (5, 4, 3, 3)),
}


def leaves(result):
    return [result.numpy()] if hasattr(result, "numpy") else [y for part in result for y in leaves(part)]


@pytest.mark.parametrize("name", CASES)
def test_an_operator_is_read_as_tvm_computes_it(name):
    body, *shapes = CASES[name]
    module, rng = module_of(body, shapes), np.random.default_rng(0)
    arrays = {f"x{at}": rng.standard_normal(shape, "f4") for at, shape in enumerate(shapes)}
    machine = relax.VirtualMachine(tvm.compile(module, UNOPTIMISED), tvm.cpu())
    wanted = leaves(machine["main"](*map(tvm.runtime.tensor, arrays.values())))
    for got, want in zip(reference.run(prepare(read(module)), arrays), wanted, strict=True):
        np.testing.assert_allclose(got, want, atol=3e-5, strict=True)


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (lambda x: op.cumsum(x, 1), "tvmtc does not know this operator"),
        (lambda x: nn.adaptive_avg_pool2d(x, (2, 2)), "its 2 windows do not divide 7 pixels"),
        (resizing("cubic", "half_pixel")[0], "only nearest and linear resizing of floats is supported"),
        (lambda x: emit_te(topi.exp, x), "it has no sums"),
    ],
)
def test_what_is_not_understood_has_its_cause(body, problem):
    assert [x["problem"] for x in read(module_of(body, [X])).nodes if "problem" in x.attributes] == [problem]
