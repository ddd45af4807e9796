"""Running sums, products and extremes."""

from __future__ import annotations

from jtile.lowering.cpu.codegen.context import Context
from jtile.lowering.cpu.codegen.nests import (
    along_last_axis,
    bound,
    chunks,
    collapse,
    copy,
    lanes_along,
    nest,
    store,
)
from jtile.lowering.cpu.codegen.ops.reductions import RUN, Monoid, down_columns, monoid
from jtile.lowering.cpu.codegen.ops.shapes import flip
from jtile.lowering.cpu.codegen.tiles import Deferred, Memory, Point, Tile
from jtile.lowering.cpu.llvm import F32, F64, Builder, Int, Value


def scan(context: Context, x: Tile, kind: str, axis: int, reverse: bool) -> Tile:
    builder, how = context.builder, monoid(context.builder, kind, x.dtype)
    others = [other for other in range(len(x.shape)) if other != axis]

    def write(destination: Memory) -> None:
        if reverse and destination.box[axis] != x.box[axis]:  # a reversed scan starts from the far end
            store(context, destination, copy(context, result))
            return
        tiles = [destination, x.within(destination.box)]
        tiles = [flip(tile, [axis]) for tile in tiles] if reverse else tiles
        if all(size == 1 for size in x.shape[axis + 1 :]):
            (target, source), _ = collapse(tiles, others, [axis])
            _along_rows(builder, target, along_last_axis(context, source), how)
        else:
            (target, source), _ = collapse(tiles, [axis], others)
            source = along_last_axis(context, source)
            down_columns(
                context, [source], how, 1, lambda point, state: target.put_rounded(builder, point, state[0])
            )

    result = Deferred(x.shape, x.dtype, x.box, write, (x,))
    return result


def _along_rows(builder: Builder, target: Memory, source: Tile, how: Monoid) -> None:
    lanes = min(lanes_along(builder, -1, source), builder.target.lanes)
    identity, extent = builder.splat(how.identity[0], lanes), target.box[-1]

    def combine(earlier: Value, later: Value) -> Value:
        return how.combine(builder, [earlier], [later])[0]

    def run(index: tuple[Int, ...], start: Int, stop: Int, earlier: Value | None = None) -> Value:
        """Scans a part of a row, after `earlier`, and gives that part's own total."""

        def chunk(i: Int, used: Int | None, total: Value) -> list[Value]:
            point = Point((*index, i), -1, lanes, used)
            prefix = source.at(builder, point)
            for shift in (1 << level for level in range(lanes.bit_length() - 1)):
                # Rotating and masking, because LLVM shifts zeros in with `vexpand`, which is slow.
                moved = builder.shuffle(prefix, None, [(lane - shift) % lanes for lane in range(lanes)])
                prefix = builder.select(builder.first_lanes(shift, lanes), prefix, combine(moved, prefix))
            so_far = combine(total, prefix)
            target.put_rounded(builder, point, so_far if earlier is None else combine(earlier, so_far))
            return [combine(total, builder.shuffle(prefix, None, [lanes - 1] * lanes))]

        return chunks(builder, stop, lanes, chunk, [identity], start=start)[0]

    def row(index: tuple[Int, ...]) -> None:
        def add_run(start: Int, total: Value) -> list[Value]:
            stop = builder.minimum(start + RUN * lanes, extent)
            part = run(index, start, stop, builder.cast("fptrunc", total, F32))
            return [total + builder.cast("fpext", builder.extract(part, 0), F64)]

        if how.drifts and bound(target, -1) > RUN * lanes:
            builder.loop(0, extent, add_run, [builder.constant(F64, 0)], RUN * lanes)
        else:
            run(index, 0, extent)

    nest(builder, target.box[:-1], row)
