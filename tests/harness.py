"""Builds and runs one candidate, in a worker process that sees the emulator or a real GPU."""

import pickle
import sys
from pathlib import Path

import numpy as np

from tvmtc.kernels.catalogue import plan_of
from tvmtc.kernels.norm_sums import SUMS
from tvmtc.tuning.builder.compile import program as program_of
from tvmtc.tuning.measure import device
from tvmtc.tuning.measure.problem import ConvProblem, Problem
from tvmtc.tuning.measure.program import Loaded, Steps, arranged, launch
from tvmtc.workload.conv import Conv
from tvmtc.workload.extent import at
from tvmtc.workload.reference import convolve


def run(candidate, gpu, arrays=None):
    """The product's own verdict, the outputs of two launches, and NumPy's. The second writes over any residual."""
    variant = candidate.variant
    problem = ConvProblem(variant.outer, arrays)
    program = Loaded(program_of(candidate, gpu), problem)
    outputs, result = [], problem.buffers[variant.outer.output]
    for _ in range(2):
        verdict = program.check(program)
        outputs.append(result.read().reshape(result.shape).astype(np.float64))
    if variant.outer.residual and candidate.template:
        outputs[1] = over_the_residual(program_of(candidate, gpu), problem)
    return verdict, outputs, convolve(variant.outer, problem.arrays)


def outcome(candidate, gpu, arrays=None):
    """The product's verdict on a kernel of any operator, and its output."""
    op = candidate.variant.outer
    problem = Problem(op, arrays)
    program = Loaded(program_of(candidate, gpu), problem)
    return program.check(program), problem.buffers[op.output].read().astype(np.float64)


def over_range(candidate, gpu, points):
    """The verdict on one kernel at each of some values of its symbols."""
    program, results = program_of(candidate, gpu), []
    for values in points:
        op = candidate.variant.outer.at(values)
        loaded = Loaded(program, (ConvProblem if isinstance(op, Conv) else Problem)(op), values)
        results.append(loaded.check(loaded))
    return results


def bias_of(candidate, gpu):
    """The mean relative error on positive operands with all their bits, whose errors do not cancel in a sum."""
    conv, rng = candidate.variant.outer, np.random.default_rng(0)
    *inputs, _ = conv.tensors.items()
    _, (got, _), want = run(candidate, gpu, {name: rng.uniform(1, 2, shape).astype("f4") for name, shape in inputs})
    return float(got.sum() / want.sum() - 1)


def with_a_nan(candidate, gpu):
    """The output, when the first element of x is NaN."""
    problem = ConvProblem(candidate.variant.outer)
    problem.arrays["x"].flat[0] = np.nan
    problem.buffers["x"], result = device.Buffer.holding(problem.arrays["x"]), problem.buffers["y"]
    Loaded(program_of(candidate, gpu), problem)()
    return result.read().reshape(result.shape)


def in_slices(candidate, gpu):
    """The buffer of y after a launch, and what it should hold. Slices with equal pixels and pitch share a buffer."""
    conv = candidate.variant.outer
    plan, program = plan_of(candidate, gpu), program_of(candidate, gpu)
    arrays, wide, shapes = conv.inputs(), {}, plan.arguments
    want = convolve(conv, arrays)
    arrays |= {"w": arranged(program, arrays["w"]), "y": np.full(conv.y_shape, np.nan, conv.types["y"])}
    for name, (_, first) in plan.placements.items():
        whole = wide.setdefault(shapes[name], np.full(shapes[name], np.nan, conv.types[name]))
        whole[..., first : first + arrays[name].shape[-1]] = arrays[name]
        arrays[name] = whole
    buffers = {id(array): device.Buffer.holding(array) for array in arrays.values()}
    steps = Steps(program)
    named = {name: buffers[id(array)] for name, array in arrays.items()}
    named |= {name: device.Buffer(*kind) for name, kind in steps.scratch.items()}
    launch(steps.bind(lambda name, _: named[name].tensor()), device.stream())
    whole, first = arrays["y"].astype(np.float64), candidate.schedule.get("y_first", 0)
    whole[..., first : first + conv.out_channels] = want
    return buffers[id(arrays["y"])].read().reshape(whole.shape).astype(np.float64), whole


def with_statistics(candidate, gpu, mean, values=None):
    """y, what it should be, and its statistics, when the bias is about `mean`."""
    conv, program = candidate.variant.outer.at(values), program_of(candidate, gpu)
    arrays = conv.inputs()
    arrays["bias"] = (arrays["bias"] + mean).astype(conv.types["bias"])
    inputs = [device.Buffer.holding(x) for x in {**arrays, "w": arranged(program, arrays["w"])}.values()]
    plan = plan_of(candidate, gpu)
    outputs = [device.Buffer(at(plan.arguments[name], values), plan.types[name]) for name in ("y", "statistics")]
    steps, kernel = Steps(program, values), program.kernel
    ((function, _),) = steps.bind(lambda name, shape: None)
    tensors = [x.tensor(at(shape, values)) for x, (shape, _) in zip(inputs + outputs, kernel.arguments, strict=True)]
    launch([(function, tensors + [values[name] for name in kernel.symbols])], device.stream())
    assert all(buffer.guard_intact() for buffer in outputs)
    y, statistics = (buffer.read().reshape(buffer.shape).astype(np.float64) for buffer in outputs)
    return y, convolve(conv, arrays), statistics


def with_norm_sums(candidate, gpu, mean):
    """The inputs, the convolution's result as NumPy has it, and the kernel's result and sums from two launches."""
    conv, program, rng = candidate.variant.outer, program_of(candidate, gpu), np.random.default_rng(1)
    norm, arrays, steps = program.kernel.norm, conv.inputs(), Steps(program)
    arrays |= {name: rng.normal(size=shape).astype(norm.types[name]) for name, shape in norm.inputs.items()}
    for name in arrays.keys() & {"bias", "norm_x", "norm_mean"}:
        arrays[name] = (arrays[name] + mean).astype(arrays[name].dtype)
    results = {conv.output: (conv.tensors[conv.output], conv.types[conv.output]), SUMS: (norm.shape, "float32")}

    def run_once():
        written = {name: device.Buffer(*kind) for name, kind in (results | steps.scratch).items()}
        for buffer in written.values():
            buffer.poison()
        buffers = {name: device.Buffer.holding(array) for name, array in arrays.items()} | written
        launch(steps.bind(lambda name, shape: buffers[name].tensor(shape)), device.stream())
        assert all(buffer.guard_intact() for buffer in written.values())
        return [buffers[name].read().reshape(buffers[name].shape).astype(np.float64) for name in results]

    launches = run_once(), run_once()
    return {name: array.astype(np.float64) for name, array in arrays.items()}, convolve(conv, arrays), launches


def over_the_residual(program, problem):
    """As in an export."""
    result = problem.buffers["y"] = problem.buffers["residual"]
    Loaded(program, problem)()
    return result.read().reshape(result.shape).astype(np.float64)


if __name__ == "__main__":  # for compute-sanitizer: launch some pickled candidates once each, and print the verdicts
    device._GUARD = 1  # so that it sees any access past a tensor
    for candidate, gpu in pickle.loads(Path(sys.argv[1]).read_bytes()):
        program = Loaded(program_of(candidate, gpu), ConvProblem(candidate.variant.outer))
        print("verdict:", program.check(program).outcome, flush=True)
