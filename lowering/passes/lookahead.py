"""Tells each window that moves with a loop where the next trip's lies, so that it can be prefetched.

No hardware can guess a window that a table points to or that leaps over pages, and a product
reads its windows in bursts.
"""

from __future__ import annotations

from collections.abc import Sequence

from jtile.lowering.grid import grid_axes
from jtile.primitives.control.launch import launch_p
from jtile.primitives.control.loop import counter_of, loop_p
from jtile.primitives.ir import Eqn, Op, Region, Var, current_scope
from jtile.primitives.ops.windows import read_p, view_p
from jtile.primitives.rewriter import Rewriter
from jtile.primitives.scalars import algebra as al
from jtile.primitives.scalars.expr import Int, Symbol, symbols_of

_PAGE = 4096  # bytes; a stream that skips as many has to start anew

# Its operand, a window. On the next trip that will have moved by `step` along each axis.
lookahead_p = Op("lookahead", lambda x, *, step: x, lambda x, *, step: x.data)


def look_ahead(program: Region, most_bytes: int) -> Region:
    """Marks the windows of at most `most_bytes`."""
    windows: dict[Eqn, _Loop] = {}
    for launch in (eqn for eqn in program.walk() if eqn.primitive is launch_p and most_bytes):
        body, grid = launch.params["body"], [axis.loop for axis in grid_axes(launch)]
        for eqn in body.walk():
            if eqn.primitive is loop_p and eqn not in grid:
                loop = _Loop(eqn.params["body"], set(body.uses.vars))
                views = (view for view in loop.views if view.outvars[0].aval.nbytes <= most_bytes)
                windows.update(dict.fromkeys(filter(loop.gains, views), loop))
    return _Marker(windows).run(program) if windows else program


class _Loop:
    """The windows that a loop's body takes from the kernel's `inputs`, and the reads that place them."""

    def __init__(self, body: Region, inputs: set[Var]) -> None:
        self.counter, self.inner = counter_of(body), body.binds
        self.multiplies = any(eqn.primitive.unit == "cube" for eqn in body.walk())
        loads = [eqn for eqn in body.walk() if eqn.primitive in (view_p, read_p) and eqn.invars[0] in inputs]
        self.views = [eqn for eqn in loads if eqn.primitive is view_p]
        self.reads: dict[Symbol, Eqn] = {}  # those that can be done a trip early, and differ then
        for eqn in loads:
            if eqn.primitive is read_p and self._moves((eqn.params["indices"], eqn.params["default"])):
                self.reads[eqn.outvars[0].aval.expr] = eqn

    def _moves(self, ints: tuple) -> bool:
        """Whether `ints` change from trip to trip, in a way that is known a trip before."""
        changing = symbols_of(ints) & self.inner
        return bool(changing) and changing <= {self.counter, *self.reads}

    def gains(self, view: Eqn) -> bool:
        offsets = view.params["offsets"]
        if not self._moves(offsets):
            return False
        source, leap = view.invars[0].aval, 0
        for offset, size in zip(offsets, source.shape):
            leap = leap * size + al.linear(offset)[0].get(self.counter, 0)
        skipped = abs(leap) * source.dtype.itemsize - view.outvars[0].aval.nbytes
        return self.multiplies or skipped >= _PAGE or not symbols_of(offsets).isdisjoint(self.reads)


class _Marker(Rewriter):
    def __init__(self, windows: dict[Eqn, _Loop]) -> None:
        super().__init__()
        self.windows = windows

    def rewrite(self, eqn: Eqn) -> Sequence[Var]:
        results = self.copy(eqn)
        if (loop := self.windows.get(eqn)) is None:
            return results
        step = tuple(al.sub(self._next(offset, loop), self.ints(offset)) for offset in eqn.params["offsets"])
        return [lookahead_p(*results, step=step)]

    def _next(self, x: Int, loop: _Loop) -> Int:
        """The value of `x` on the next trip."""
        symbols = sorted(symbols_of(x), key=lambda symbol: symbol.order)
        return al.substitute(x, {symbol: self._next_symbol(symbol, loop) for symbol in symbols})

    def _next_symbol(self, symbol: Symbol, loop: _Loop) -> Int:
        if (read := loop.reads.get(symbol)) is None:
            return al.add(self.ints(symbol), int(symbol is loop.counter))
        scope = current_scope()
        if (early := scope.recall(read)) is None:
            indices, default = (
                tuple(self._next(i, loop) for i in read.params["indices"]),
                read.params["default"],
            )
            default = None if default is None else self._next(default, loop)
            early = scope.memo[read] = read_p(*self.operands(read), indices=indices, default=default)
        return early.aval.expr
