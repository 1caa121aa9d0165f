"""Put one call in the place of each region that is ours."""

import functools
import operator
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._inductor import config
from torch._subclasses.fake_tensor import FakeTensor

from tvmtc.errors import brief
from tvmtc.pytorch import journal
from tvmtc.pytorch.journal import Decision
from tvmtc.pytorch.regions.deciding import Trial
from tvmtc.pytorch.regions.finding import Region, example, find
from tvmtc.pytorch.regions.runner import Runner
from tvmtc.pytorch.settings import Settings

#: By a name that a later process gives the same region, as Inductor's cached code calls it by that.
_runners: dict[str, Runner] = {}  # each lasts for ever, since a CUDA graph may refer to its kernels and constants
_uses = Counter[str]()
_sizes: dict[frozenset[str], set[tuple[int, ...]]] = defaultdict(set)  # of the graphs with regions, by their inputs

_LIBRARY = torch.library.Library("tvmtc_regions", "DEF")
_LIBRARY.define("run(Tensor[] inputs, str name) -> Tensor[]", tags=(torch.Tag.needs_exact_strides,))
_LIBRARY.impl("run", lambda inputs, name: _runners[name](*inputs), "CompositeExplicitAutograd")
_LIBRARY.impl("run", torch.library.fallthrough_kernel, "Autograd")


@torch.library.register_fake("tvmtc_regions::run", lib=_LIBRARY)
def _(inputs: Sequence[torch.Tensor], name: str) -> list[torch.Tensor]:
    return [spec.empty(_runners[name].device) for spec in _runners[name].outputs]


def compile_with_regions(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    settings: Settings,
    options: Mapping[str, Any],
    compile_rest: Callable[[], Callable[..., Any]],
) -> Callable[..., Any]:
    """`options` are Inductor's. `compile_rest` compiles the module as it is then, if that leaves any work."""
    options = {"freezing": config.freezing, "triton.cudagraphs": config.triton.cudagraphs, **options}
    given = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    given |= {x: operator.attrgetter(x.target)(module) for x in module.graph.find_nodes(op="get_attr")}
    work, won = {node for node in module.graph.nodes if node.op.startswith("call")}, dict[Region, str]()
    decisions: list[Decision] = []
    tensors = {x: given[x] for x in sorted(given, key=str) if torch.is_tensor(given[x]) and not given[x].is_nested}
    for region in _regions(module, tensors):
        trial = Trial(region, {x: given[x] for x, spec in region.inputs.items() if spec.weight}, settings, options)
        runner, more = trial.decide()
        decisions += more
        if runner:
            _uses[trial.key] += 1
            won[region] = f"{trial.key}-{_uses[trial.key]}"
            _runners[won[region]], work = runner, work.difference(region.nodes)
    renamed: dict[fx.Node, fx.Node] = {}
    for region, name in won.items():
        _replace(module.graph, region, name, renamed, directly=not work)
    if won:
        module.recompile()
        _sizes[_names(tensors)].add(_flat(tensors.values()))
    compiled = _alone(module) if won and not work else compile_rest()
    listing = _listing(compiled, decisions)
    for name in won.values():
        weakref.finalize(listing, _runners[name].thaw).atexit = False
    return listing if decisions else compiled


def _alone(module: fx.GraphModule) -> Callable[..., Any]:
    """Its code, without Inductor. Weights become plain attributes: nn.Module takes a microsecond to find each."""
    copy = fx.GraphModule(module, module.graph)
    for each in list(copy.modules()):
        vars(each).update(each._parameters | each._buffers | each._modules)
    forward: Callable[..., Any] = copy.forward
    return forward


def _regions(module: fx.GraphModule, tensors: Mapping[fx.Node, torch.Tensor]) -> list[Region]:
    if any(isinstance(x, FakeTensor) for x in tensors.values()):  # there are no weights to check with
        return []
    try:
        _leave_to_earlier_graphs(tensors)
        return list(find(module))
    except Exception as error:  # whatever it is, Inductor can still run the model
        journal.note("the model", Decision(shape="all", reason=f"finding its regions failed: {brief(error)}"))
        return []


def _leave_to_earlier_graphs(tensors: Mapping[fx.Node, torch.Tensor]) -> None:
    """After one odd batch, Dynamo makes a graph for any size, which would take the usual size from its regions."""
    traced, now = _flat(map(example, tensors)), _flat(tensors.values())
    for sizes in _sizes.get(_names(tensors), set()) - {now}:
        pairs = [(own, size) for own, size in zip(traced, sizes, strict=False) if isinstance(own, torch.SymInt)]
        if pairs and all(a == b for own, a, b in zip(traced, now, sizes, strict=False) if isinstance(own, int)):
            bool(functools.reduce(operator.or_, (own != size for own, size in pairs)))  # which makes it a guard


def _names(tensors: Mapping[fx.Node, torch.Tensor]) -> frozenset[str]:
    return frozenset(x.name for x in tensors)


def _flat(tensors: Iterable[torch.Tensor]) -> tuple[Any, ...]:
    return tuple(size for x in tensors for size in x.shape)


def _replace(graph: fx.Graph, region: Region, name: str, renamed: dict[fx.Node, fx.Node], directly: bool) -> None:
    """`renamed` has what took the places of earlier regions' nodes."""
    with graph.inserting_before(region.nodes[0]):
        inputs = [graph.node_copy(x) if x.op == "get_attr" else renamed.get(x, x) for x in region.inputs]
        if directly:  # the dispatcher would take longer over the weights than we do
            call = graph.call_function(_run, (name, *inputs))
        else:
            call = graph.call_function(torch.ops.tvmtc_regions.run.default, (inputs, name))
        call.meta["example_value"] = [example(y) for y in region.outputs]
        for at, y in enumerate(region.outputs):
            renamed[y] = graph.call_function(operator.getitem, (call, at))
            renamed[y].meta["example_value"] = example(y)
    for node in region.needed:
        if node in region.same:
            renamed[node] = renamed.get(region.same[node], region.same[node])
        if node in renamed:
            node.replace_all_uses_with(renamed[node])
    for node in reversed(region.nodes):
        if not node.users:
            graph.erase_node(node)


def _run(name: str, *inputs: torch.Tensor) -> list[torch.Tensor]:
    return _runners[name](*inputs)


def _listing(compiled: Callable[..., Any], decisions: Sequence[Decision]) -> Callable[..., Any]:
    @functools.lru_cache(maxsize=1)
    def note(clearings: int) -> None:
        """Once in each list that `decisions` starts."""
        for decision in decisions:
            journal.note(decision.layer, decision)

    def run(*arguments: Any) -> Any:
        note(journal.clearings())
        return compiled(*arguments)

    return run
