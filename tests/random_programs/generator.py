"""Whole programs: statements, loops, conditions and hints, nested at random."""

import textwrap

import jax
import numpy as np

from random_programs import model, operations, values
from random_programs.case import DTYPES, Case
from random_programs.operations import OPERATIONS
from random_programs.writer import NUMBERS, Writer, listed

_MAX_DEPTH = 3
_FAVOURS = (0.1, 1, 1, 1, 5)  # each program leans on a few families, so that rare pairs meet


def generate(seed, *, smooth=False, without=(), statements=None):
    """A program of about so many `statements`.

    A `smooth` one computes in float32 on continuous inputs, with ops that are differentiable almost
    everywhere. `without` names families to leave out: keys of `OPERATIONS` and `_Generator.STRUCTURES`,
    and `"x64"`, which one program in five uses.
    """
    x64 = seed % 5 == 4 and not smooth and "x64" not in without
    with values.arithmetic(), jax.enable_x64(x64):
        generator = _Generator(seed, smooth, without, x64)
        generator.statements(statements or generator.between(1, 7))
    return generator.finish(seed)


def _free(nbytes, copies):
    return 0.0


def _one(nbytes, read):
    return 1


class _Generator(Writer):
    STRUCTURES = (
        ("loop", 16),
        ("tiled_loop", 10),
        ("scattered_loop", 2),
        ("while_loop", 3),
        ("cond", 6),
        ("hints", 7),
        ("read", 5),
        ("typed_read", 3),
    )

    def __init__(self, seed, smooth, without, x64):
        super().__init__(seed, smooth, x64)
        self.operations = [
            (write, weight * self.one_of(*_FAVOURS))
            for name, (write, weight, differentiable) in OPERATIONS.items()
            if name not in without and (differentiable or not smooth)
        ]
        self.structures = [
            (getattr(self, name), weight * self.one_of(*_FAVOURS))
            for name, weight in self.STRUCTURES
            if name not in without
        ]
        self.without = without

    def finish(self, seed):
        self.used.discard(last := self.pick(ranks=(0, 1, 2, 3, 4, 5)))
        results = [name for name in self.tensors if name not in self.used or self.chance(0.1)] or [last]
        if not self.smooth:
            extents = [f"{results[-1]}.valid_shape[{n}]" for n in range(len(self.shape(results[-1])))]
            scalars = [*self.scalars[-2:], *extents * self.chance(0.3)]
            results += [f"jt.full((), {name}, i32)" if self.x64 else name for name in scalars]
        body = textwrap.indent("\n".join([*self.lines, f"return {listed(results)}"]), "    ")
        costs = {"thread_time": self.one_of(0.5, 5.0, 50.0, 500.0), "workers": self.one_of(2, 2, 3, 8)}
        costs["launch_time"] = self.one_of(0.0, 20.0, 1000.0)
        source = f"def program({', '.join(self.parameters)}):\n{body}\n"
        adjusted = self.chance(0.6)
        costs["cache_bytes"] = self.one_of(16, 16, 256, 1 << 20)
        if self.chance(0.5):
            costs["private_time"] = _free
        elif self.chance(0.7):  # no copies, so that workers own parts of a result
            costs |= {"most_copies": _one, "stripe_bytes": 1}
        if self.chance(0.2):
            costs["workers"] = 64
        return Case(seed, source, self.parameters, costs if adjusted else {}, self.x64)

    def statements(self, count):
        for _ in range(count):
            nested = self.structures if self.depth < _MAX_DEPTH and self.chance(0.7**self.depth) else []
            choices, weights = zip(*self.operations, *nested)
            [write] = self.random.choices(choices, weights)
            self.let(write(self)) if write in dict(self.operations) else write()

    def read(self):
        source = self.pick(("i32", "bool")) if not self.smooth and self.chance(0.4) else None
        places = source and ", ".join(self.natural(max(size - 1, 0)) for size in self.shape(source))
        extent = f"{(name := self.pick())}.valid_shape[{self.between(0, len(self.shape(name)) - 1)}]"
        self.used.discard(name)
        value = f"jt.read({source}, {places}) % 11" if source else self.one_of(self.scalar, lambda: extent)()
        self.scalars.append(self.let(value, "s", listed=False))

    def typed_read(self):
        """A scalar from arithmetic that wraps."""
        if not self.smooth:
            value = f"jt.read(jt.mod({self.typed_scalar()}.astype(i32), 11))"
            self.scalars.append(self.let(value, "s", listed=False))

    def hints(self):
        sizes = (1, 2, 3, 4, 8, 16, 32)
        options = {
            "vec": tuple(self.one_of(*sizes) for _ in range(self.between(1, 3))),
            "cube": tuple(self.one_of(size, (size, 2 * size)) for size in self.random.choices(sizes, k=3)),
            "split_k": self.between(2, 4),
            "auto_merge": self.chance(0.5),
        }
        given = ", ".join(f"{name}={value}" for name, value in options.items() if self.chance(0.6))
        with self.block(
            "with jt.fuse():" if self.chance(0.2) else f"with jt.tiles({given}):", own_scope=False
        ):
            self.depth -= 1
            self.statements(self.between(1, 4))
            self.depth += 1

    # Control flow. A carry's successor always covers its box, or cuts it alike on every trip.

    def _initial(self):
        if self.chance(0.5):
            return self.pick(NUMBERS, (1, 2, 2, 3))
        shape = (
            self.shape(self.pick(ranks=(1, 2, 2, 3))) if self.chance(0.6) else self.sizes(self.between(1, 3))
        )
        return self.let(f"jt.full({shape}, {self.between(0, 1)}, {self.dtype()})", listed=False)

    def _carries(self):
        counter = [self.let(self.scalar(1), "s", listed=False)] if self.chance(0.15) else []
        return [self._initial() for _ in range(self.one_of(1, 1, 1, 2))] + counter

    def _is_tensor(self, name):
        return isinstance(self.names[name], values.Tensor)

    def _publish(self, names):
        for name in names:
            (self.tensors if self._is_tensor(name) else self.scalars).append(name)

    def _unpacked(self, expression, count):
        names = [self.fresh("c") for _ in range(count)]
        self.write(f"{listed(names)} = {expression}")
        return names

    def _successors(self, carries, cuts=None):
        """Writes a body, and gives its results."""
        if self.chance(0.3):  # otherwise it only writes its carries, and may well run in parallel
            self._publish(carries)
        self.statements(self.between(0, 2))
        results = [self._updated(name) for name in carries]
        if self.chance(0.2):
            self._publish(self.one_of(results, carries))
            results = [self._updated(name) for name in results]
        types = [(self.shape(name), self.type_of(name)) for name in results if self._is_tensor(name)]
        if len(types) == 2 and types[0] == types[1] and self.chance(0.5):
            results[:2] = f"jt.fill({results[1]})", f"jt.fill({results[0]})"
        return [
            f"{name} + {cut}" if cut else name for name, cut in zip(results, cuts or [None] * len(results))
        ]

    def _updated(self, carry):
        if not self._is_tensor(carry):
            return self.let(f"({carry} + {self.scalar(1)}) % 97", "s", listed=False)
        if self.depth < _MAX_DEPTH and self.chance(0.3):
            allowed = [name for name in ("loop", "loop", "cond") if name not in self.without]
            return getattr(self, self.one_of(*allowed))([carry])[0] if allowed else carry
        rewrites = [operations.assemble, operations.set_item, operations.scatter]
        rewrites = [write for write in rewrites if write.__name__ not in self.without]
        expression = self.one_of(
            *[lambda: self._tile_written(carry)] * 5,
            *[lambda: f"{carry} + jt.fill({self.beside(carry)})"] * 2,
            lambda: f"jt.maximum({carry}, jt.fill({self.beside(carry)}))",
            lambda: f"jt.fill({self.shaped(self.shape(carry), self.type_of(carry))}, 1)",
            lambda: self.one_of(*rewrites)(self, carry),
            lambda: carry,
        )()
        return self.let(expression, listed=False)

    def _tile_written(self, carry):
        """An `assemble` whose window moves with the loops around it, and may overlap the last trip's."""
        shape = list(self.shape(carry))
        offsets = ["0"] * len(shape)
        for index in self.indices[::-1][: self.between(1, 3)]:
            axis = self.between(0, len(shape) - 1)
            if offsets[axis] == "0":
                stride = shape[axis] = max(-(-shape[axis] // self.between(1, 6)), 1)
            else:
                stride = shape[axis] * self.between(2, 4)
            offsets[axis] += f" + {index} * {stride - self.chance(0.15)}{' + 1' * self.chance(0.1)}"
        source = self.pick(NUMBERS, [len(shape)]) if self.chance(0.7) else carry
        tile = f"jt.view({source}, {tuple(shape)}, {listed(offsets)})"
        if self.chance(0.7):
            self.let(tile)
            self.statements(self.between(0, 2))
            tile = self.shaped(shape, self.type_of(carry))
        return f"jt.assemble({carry}, {tile}, {listed(offsets)}{', add=True' * self.chance(0.25)})"

    def _body(self, init, cuts):
        name, index = self.fresh("body"), self.fresh("k")
        self.names[index], self.names["carry"] = model._Index(0), [self.names[one] for one in init]
        with self.block(f"def {name}({index}, carry):"):
            self.indices.append(index)
            self.lines.append(f"return {listed(self._successors(self._unpacked('carry', len(init)), cuts))}")
        return name

    def _cuts(self, init):
        """For each carry perhaps a tensor from outside the loop, whose box then cuts the carry's."""
        return [self.beside(name) if self._is_tensor(name) and self.chance(0.1) else None for name in init]

    def loop(self, given=None):
        init = given or self._carries()
        cuts = None if given else self._cuts(init)
        most = 11 if self.depth == 0 else 4
        count = self.between(0, most) if self.chance(0.4) else f"jt.minimum({self.natural(most)}, {most})"
        start, stop, step = self.one_of(
            *[(0, count, 1)] * 5,
            (self.between(0, 3), count, self.between(1, 3)),
            (count, -1, -self.between(1, 2)),
        )
        if step > 0 and self.chance(0.1):
            start = self.natural(2)
        options = f", {step=}" * (step != 1) + ", parallel=False" * self.chance(0.1)
        if self.chance(0.3):
            options += f", unroll={self.one_of((2,), (3,), (2, 4), (2, 3, 8)[: 3 - self.depth])}"
        body = self._body(init, cuts)
        if self.chance(0.1) and "variants" not in self.without:
            options += f", variants={{{self.between(2, 3)}: {self._body(init, cuts)}}}"
        results = self._unpacked(f"jt.loop({start}, {stop}, {body}, {listed(init)}{options})", len(init))
        self._publish(() if given else results)
        return results

    def tiled_loop(self):
        """A tensor taken tile by tile, as a user would write it: the tiles cover the result or its box."""
        shape = self.shape(source := self.pick(NUMBERS, (1, 2, 2, 3)))
        tile = [max(-(-size // self.between(1, 5)), 1) for size in shape]
        dtype = self.type_of(source)
        init = self.one_of(source, *[f"jt.full({shape}, {self.between(0, 1)}, {dtype})"] * 3)

        def nest(init, offsets, axes):
            if not axes:
                self.let(f"jt.view({source}, {tuple(tile)}, {listed(offsets)})")
                self.statements(self.between(0, 3))
                return self.let(
                    f"jt.assemble({init}, {self.shaped(tile, dtype)}, {listed(offsets)})", listed=False
                )
            axis, name, index = axes[0], self.fresh("body"), self.fresh("k")
            stop = self.one_of(shape[axis], f"{source}.valid_shape[{axis}]")
            step, moved = self.one_of(1, 1, tile[axis]), {axis: f"{index} * {tile[axis]}"}
            if step > 1:
                moved = {axis: index}
            elif len(axes) > 1 and self.chance(0.3):  # two axes in one loop
                inner = max(-(-shape[axes[1]] // tile[axes[1]]), 1)
                moved = {
                    axis: f"{index} // {inner} * {tile[axis]}",
                    axes[1]: f"{index} % {inner} * {tile[axes[1]]}",
                }
                stop = f"({stop} + {tile[axis] - 1}) // {tile[axis]} * {inner}"
            else:
                stop = f"({stop} + {tile[axis] - 1}) // {tile[axis]}"
            self.names[index], self.names["carry"] = model._Index(0), [eval(init, self.names)]
            with self.block(f"def {name}({index}, carry):"):
                self.indices += [index] * (step == 1)
                [carry] = self._unpacked("carry", 1)
                inside = [moved.get(one, offset) for one, offset in enumerate(offsets)]
                result = nest(carry, inside, axes[len(moved) :])
                self.lines.append(f"return ({result},)")
            unroll = ", unroll=(2,)" * self.chance(0.15)
            return self._unpacked(f"jt.loop(0, {stop}, {name}, ({init},), {step=}{unroll})", 1)[0]

        axes = self.random.sample(range(len(shape)), self.between(1, len(shape)))
        tile = [size if axis in axes else shape[axis] for axis, size in enumerate(tile)]
        self._publish([nest(init, [0] * len(shape), axes)])

    def scattered_loop(self):
        """A loop declared parallel, whose offsets are data: distinct where it sets, and any where it adds."""
        shape, add = self.shape(init := self._initial()), self.chance(0.5)
        rows, trips = self.between(1, 4), self.between(1, 8)

        def draw(rng, _):
            return rng.choice(
                np.arange(-1, max(shape[0] // rows + 1, trips), dtype=np.int32), trips, replace=add
            )

        table, name, index = self.parameter("table", DTYPES["i32"], draw), self.fresh("body"), self.fresh("k")
        self.names[index] = model._Index(0)
        with self.block(f"def {name}({index}, carry):"):
            self.indices.append(index)
            self.statements(self.between(0, 2))
            tile = self.shaped((rows, *shape[1:]), self.type_of(init))
            offsets = listed([f"jt.read({table}, {index}) * {rows}", *[0] * (len(shape) - 1)])
            self.lines.append(f"return (jt.assemble(carry[0], {tile}, {offsets}, {add=}),)")
        call = f"jt.loop(0, {self.natural(trips)} + 1, {name}, ({init},), parallel=True)"
        self._publish(self._unpacked(call, 1))

    def while_loop(self):
        init, limit, name = self._carries(), self.natural(5), self.fresh("body")
        cuts = self._cuts(init)
        self.names["carry"] = [0, *(self.names[one] for one in init)]
        with self.block(f"def {name}(carry):"):
            counter, *carries = self._unpacked("carry", len(init) + 1)
            self.indices.append(f"({counter})")
            results = [f"{counter} + {self.between(1, 2)}", *self._successors(carries, cuts)]
            self.lines.append(f"return {listed(results)}")
        test = f"lambda carry: carry[0] < jt.minimum({limit}, 6)"
        self._publish(self._unpacked(f"jt.while_loop({test}, {name}, {listed([0, *init])})", len(init) + 1))

    def cond(self, given=None):
        operands, test, branches = given or self._carries(), self.condition(), []
        for _ in range(2):
            branches.append(self.fresh("branch"))
            with self.block(f"def {branches[-1]}():"):
                results = operands if self.chance(0.25) else self._successors(operands)
                if not given and self._is_tensor(first := operands[0]) and self.chance(0.4):
                    results = [self.shaped(self.shape(first), self.type_of(first)), *results[1:]]
                self.lines.append(f"return {listed(results)}")
        results = self._unpacked(f"jt.cond({test}, {', '.join(branches)})", len(operands))
        self._publish(() if given else results)
        return results
