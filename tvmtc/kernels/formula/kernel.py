"""A formula as a kernel in TIR."""

import contextlib
import functools
import itertools
import math
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tvmtc.compat.core import T
from tvmtc.kernels.common import kit
from tvmtc.kernels.common.lowering import operation
from tvmtc.kernels.common.parameters import passed
from tvmtc.kernels.formula import memory
from tvmtc.kernels.formula.pieces import Piece
from tvmtc.kernels.formula.plan import FormulaPlan
from tvmtc.kernels.formula.sharing import Loop, Sharing
from tvmtc.workload.expression import Expr, Scalar, neutral
from tvmtc.workload.extent import Size, divisor, least, most, varies
from tvmtc.workload.formula import extents, points
from tvmtc.workload.index import Index, inside
from tvmtc.workload.op import MAX_ELEMENTS

_SLOT = 8  # bytes of shared memory for a warp's part of a reduction


def emit(plan: FormulaPlan, buffers: dict[str, Any], dependent: bool) -> None:
    totals = max((len(parts) for sharing in plan.sharings for _, parts in sharing.reductions), default=0)
    shared_bytes = _SLOT * totals * plan.across * (plan.spread // 32) * (plan.spread > 32)
    block, thread, shared = kit.launch(sum(plan.blocks), plan.threads, 1, shared_bytes)
    if dependent:
        kit.await_previous_kernel()
    starts = list(itertools.accumulate(plan.blocks, initial=0))
    for sharing, (start, end) in zip(plan.sharings, itertools.pairwise(starts), strict=True):
        with kit.when(start == 0 or block >= start, end == starts[-1] or block < end):
            _Thread(plan, sharing, list(buffers.values()), shared).run((block - start) * plan.threads + thread)


def _combine(node: Expr, a: Any, b: Any) -> Any:
    """Two terms of a reduction."""
    return operation(Expr(node.data[0], dtype=node.dtype), a, b)


def _cell(value: Any, dtype: str) -> Any:
    cell = kit.registers("v", 1, dtype)
    kit.assign(cell, 0, value)
    return cell


def _long(size: Size) -> Any:
    return passed(size, "int64", "int64") if varies(size) else T.int64(size)


class _Thread:
    def __init__(self, plan: FormulaPlan, sharing: Sharing, buffers: Sequence[Any], shared: Any) -> None:
        self.formula, self.plan, self.sharing, self.buffers, self.shared = plan.given, plan, sharing, buffers, shared
        self.wide = max(most(math.prod(shape)) for shape in plan.arguments.values()) > MAX_ELEMENTS
        self.known: ChainMap[Any, Any] = ChainMap()  # each loop has a level
        self.read: dict[Any, set[int]] = defaultdict(set)  # the constant parts of offsets that differ only in those

    def run(self, index: Any) -> None:
        """Spare threads repeat the last row, as shuffles need whole warps."""
        plan, sharing = self.plan, self.sharing
        group, place = kit.div_mod(kit.keep("index", index), plan.spread)
        self.member, self.beside = kit.div_mod(place, plan.across)
        row, last = group * plan.across + self.beside, points(sharing.rows) - 1
        digits = kit.unravel(kit.keep("point", T.min(row, last)), extents(sharing.rows))
        self.known.update(zip(sharing.rows, digits, strict=True))
        self.known.update(dict.fromkeys(sharing.member.operands, self.member))
        for loop, parts in sharing.reductions:
            self._reduce(loop, parts)
        loop, groups = sharing.stores
        with self._turns(loop, [element.body for elements in groups for element in elements]):
            values = [[self.value(element.body, held=True) for element in elements] for elements in groups]
            for place, elements, results in zip(loop.places, groups, values, strict=True):
                self._store(elements, results, [row <= last, self.value(inside(place, loop.size))])

    @contextlib.contextmanager
    def _turns(self, loop: Loop, roots: Iterable[Expr]) -> Iterator[None]:
        """What is the same in every turn is computed before the first."""
        nodes = list(dict.fromkeys(node for root in roots for node in self._needed_for(root)))
        for load in (node for node in nodes if node.op == "load"):
            offset = load.operands[0]
            assert isinstance(offset, Index)
            self.read[load.data[0], offset - offset.shift].add(offset.shift)
        if not loop.turn.operands:
            yield
            return
        (counter,) = loop.turn.operands
        for node in (node for node in nodes if counter not in node.variables and not isinstance(node, Index)):
            self.value(node)
        turns = self.value(loop.turns) if loop.turns else points([counter])
        self.known = self.known.new_child()
        with T.serial(turns, unroll=False) as self.known[counter]:
            yield
        self.known = self.known.parents

    def _needed_for(self, root: Expr) -> list[Expr]:
        found, stack = {root: None}, [root]
        while stack:
            if (node := stack.pop()) not in self.known:
                stack += (fresh := [x for x in node.operands if x not in found])
                found |= dict.fromkeys(fresh)
        return list(found)

    def _reduce(self, loop: Loop, parts: Mapping[Expr, Expr]) -> None:
        """Every member of the team ends with the results."""
        totals = {node: _cell(operation(neutral(node.data[0], node.dtype)), node.dtype) for node in parts}
        with self._turns(loop, parts.values()):
            for node, total in totals.items():
                kit.assign(total, 0, _combine(node, total[0], self.value(parts[node])))
        self._shuffle(totals, self.plan.team)
        if self.plan.spread > 32:
            self._join_warps(totals)
        self.known.update({node: total[0] for node, total in totals.items()})

    def _shuffle(self, totals: Mapping[Expr, Any], members: int) -> None:
        """Among so many of the team's members in this warp."""
        for distance in (d for d in (1, 2, 4, 8, 16) if self.plan.across <= d < members * self.plan.across):
            for node, total in totals.items():
                shuffled = T.call_extern(node.dtype, "__shfl_xor_sync", T.uint32(0xFFFFFFFF), total[0], distance)
                kit.assign(total, 0, _combine(node, total[0], _cell(shuffled, node.dtype)[0]))

    def _join_warps(self, totals: Mapping[Expr, Any]) -> None:
        warps, members, pitch = self.plan.spread // 32, 32 // self.plan.across, _SLOT * self.plan.across
        warp, lane = kit.div_mod(self.member, members)
        places = [self.shared + _SLOT * self.beside + pitch * warps * number for number in range(len(totals))]
        with kit.when(T.EQ(lane, 0)):
            for place, (node, total) in zip(places, totals.items(), strict=True):
                memory.store(place + warp * pitch, node.dtype, [total[0]], "shared")
        kit.sync_block()
        for place, (node, total) in zip(places, totals.items(), strict=True):
            theirs = (place + (lane % warps + first) * pitch for first in range(0, warps, members))
            parts = [memory.load(address, node.dtype, 1, "shared")[0] for address in theirs]
            kit.assign(total, 0, functools.reduce(functools.partial(_combine, node), parts))
        kit.sync_block()
        self._shuffle(totals, warps)

    def value(self, node: Expr, held: bool = False) -> Any:
        """A number that is stored must be `held` in a register, since TVM takes the bits of no literal."""
        if node not in self.known:
            if node.op == "number" and not held:
                return operation(node)
            self.known[node] = _cell(self._compute(node), "int64" if self._is_wide(node) else node.dtype)[0]
        return self.known[node]

    def _compute(self, node: Expr) -> Any:
        if node.op == "load":
            return self._load(node.data[0], node.operands[0])
        x = [self.value(operand) for operand in node.operands]
        if self._is_wide(node) or any(map(self._is_wide, node.operands)):
            return self._in_64_bits(node, [T.Cast("int64", T.int64(v) if isinstance(v, int) else v) for v in x])
        match node.op, node.data:
            case "sum", (constant, *factors):
                return kit.i32(kit.dot(x, factors) + constant)
            case "quotient", (low, _, by):
                lift = -least(low)
                return kit.div(x[0] + lift * by, by) - lift if lift > 0 else kit.div(x[0], by)
            case "clamp" | "confine" | "position", (low, high, *_):
                return kit.i32(T.min(T.max(x[0], low), high))
            case "inside", (size,):
                return kit.below(x[0], size)
            case "index", _:
                return x[0]
            case "size", (size,):
                return passed(size, node.dtype, node.dtype)
        return operation(node, *x)

    def _is_wide(self, node: Expr) -> bool:
        """Whether it is a position that may not fit 32 bits. Only a formula with so large a tensor has any."""
        if not self.wide or isinstance(node, Scalar) or node.op == "variable":
            return False
        return isinstance(node, Index) or max(-least(node.data[0]), most(node.data[1])) > MAX_ELEMENTS

    def _in_64_bits(self, node: Expr, x: Sequence[Any]) -> Any:
        match node.op, node.data:
            case "sum", (constant, *factors):
                result = sum((term * _long(by) for term, by in zip(x, factors, strict=True)), _long(constant))
            case "quotient", (_, _, by):
                result = T.floordiv(x[0], _long(by))
            case "inside", (size,):
                return T.And(x[0] >= T.int64(0), x[0] < _long(size))
            case "index", _:
                result = x[0]
            case _, (low, high, *_):
                result = T.min(T.max(x[0], _long(low)), _long(high))
        return result if self._is_wide(node) else kit.i32(result)

    def _load(self, source: int, offset: Any) -> Any:
        """Through the longest aligned vector of which at least half is used."""
        (size, dtype), base, at = self.formula.sources[source], offset - offset.shift, offset.shift
        for length in memory.run_lengths(dtype):
            first = at - at % length
            used = len(self.read[source, base].intersection(range(first, first + length)))
            if divisor(size, *base.data) % length == 0 and (used >= max(2, length // 2) or length == 1):
                break
        if (key := (source, base, first, length)) not in self.known:
            self.known[key] = memory.load(T.address_of(self.buffers[source][self.value(base) + first]), dtype, length)
        return self.known[key][at - first]

    def _store(self, elements: Sequence[Piece], values: Sequence[Any], conditions: Sequence[Any]) -> None:
        """In the longest aligned vectors."""
        dtype, places = self.formula.dtype, defaultdict[Index, dict[int, Any]](dict)
        for x, value in zip(elements, values, strict=True):
            places[x.offset - x.offset.shift][x.offset.shift] = value
        starts = list(map(self.value, places))
        with kit.when(*conditions):
            for (base, left), start in zip(places.items(), starts, strict=True):
                while left:
                    first = min(left)
                    lengths = (n for n in memory.run_lengths(dtype) if divisor(first, *base.data) % n == 0)
                    run = next(run for n in lengths if left.keys() >= set(run := range(first, first + n)))
                    memory.store(T.address_of(self.buffers[-1][start + first]), dtype, list(map(left.pop, run)))
