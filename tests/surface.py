"""What the manual and the recipes show, a fact on each line. `python -m tests.surface` prints them."""

import __future__

import ast
import dataclasses
import importlib
import inspect
import operator
import typing
from pathlib import Path

import click

import tvmtc
from tvmtc.cli.main import main

RECORD = Path(__file__).parent / "data/surface.txt"
#: What the classes offer besides their constructors.
METHODS = {
    "tvmtc.kernels.outside": tuple(f"Template.{x}" for x in ("declines", "settings", "objection", "emit", "pack")),
    "tvmtc.exporting.running.runtime": (
        "Model.__call__",
        "Model.bind",
        "Model.context",
        "Model.output_shapes",
        "Bound.__call__",
        "Bound.launch",
        "Bound.bench",
    ),
    "tvmtc.exporting.running.context": ("Context.__call__",),
}
#: The other modules that they import from, with the functions that they call, and then any other names.
PATHS = {
    "tvmtc.compat.core": ((), ("T", "te", "topi", "tvm")),
    "tvmtc.paths": (("shipped",), ()),
    "tvmtc.precision.scales": (("load",), ()),
    "tvmtc.rewrite.quantize": (("kernel_arrays",), ()),
    "tvmtc.verify.evidence": (("judge", "marked_lines", "scan"), ("Verdict.from_json", "Verdict.to_json")),
    "tvmtc.workload.conv": ((), ("Conv", "DIRECTIONS")),
}
#: Parameters that they do not show.
UNSHOWN = {"tvmtc.Conv": ("tail", "rounded", "sums")}


def of_function(name, function):
    hidden = ("self", *UNSHOWN.get(name, ()))
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name not in hidden]
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    yield f"{name} requires ({', '.join(each.name for each in named if each.default is each.empty)})"
    for position, each in enumerate(parameters):
        if each.kind is each.VAR_KEYWORD:
            for keywords in typing.get_args(each.annotation):
                yield from (f"{name} takes {key}" for key in keywords.__annotations__)
            continue
        if each.kind is not each.KEYWORD_ONLY:
            yield f"{name} takes {'*' if each.kind is each.VAR_POSITIONAL else each.name} at {position}"
        if each.kind in (each.KEYWORD_ONLY, each.POSITIONAL_OR_KEYWORD):
            yield f"{name} takes {each.name}"
        if each.default is not each.empty and each.default is not None:
            yield f"{name} has {each.name}={each.default!r}"


def of_package():
    for name in tvmtc.__all__:
        yield from of_function(f"tvmtc.{name}", getattr(tvmtc, name))


def is_constant(node):
    return isinstance(node, ast.Assign) and not any(isinstance(each, ast.Name) for each in ast.walk(node.value))


def of_pytorch():
    """Each definition is run by itself, so that PyTorch need not be installed."""
    folder, future = Path(tvmtc.__file__).with_name("pytorch"), __future__.annotations.compiler_flag
    *statements, listed = ast.parse((folder / "__init__.py").read_text()).body
    homes = {x.name: node.module for node in statements if isinstance(node, ast.ImportFrom) for x in node.names}
    for name in ast.literal_eval(listed.value):
        module = ast.parse((folder / f"{homes[name].rpartition('.')[2]}.py").read_text())
        module.body = [node for node in module.body if getattr(node, "name", "") == name or is_constant(node)]
        exec(compile(module, name, "exec", future), scope := {**vars(dataclasses)})
        yield from of_function(f"tvmtc.pytorch.{name}", scope[name])


def of_methods():
    for module, names in METHODS.items():
        for name in names:
            owner, method = name.split(".")
            yield from of_function(name, getattr(getattr(importlib.import_module(module), owner), method))


def of_paths():
    for path, (functions, others) in PATHS.items():
        module = importlib.import_module(path)
        for name in functions:
            yield from of_function(f"{getattr(module, name).__module__}.{name}", getattr(module, name))
        yield from (f"{path} has {name}" for name in others if operator.attrgetter(name)(module))


def of_command(name, command):
    yield f"{name} requires ({', '.join(each.opts[-1] for each in command.params if each.required)})"
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    for each in command.params:
        if each in arguments:
            words = [f"argument {arguments.index(each)}" + "..." * (each.nargs == -1)]
        else:
            words = [
                word + " VALUE" * (not each.is_flag) + "..." * each.multiple for word in each.opts + each.secondary_opts
            ]
        yield from (f"{name} takes {word}" for word in words)
        yield from (f"{name} takes {words[-1]} as {choice}" for choice in getattr(each.type, "choices", ()))
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from of_command(f"{name} {word}", subcommand)


def current():
    return {*of_package(), *of_methods(), *of_paths(), *of_pytorch(), *of_command("tvmtc", main)}


if __name__ == "__main__":
    print(*sorted(current()), sep="\n")
