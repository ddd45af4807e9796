"""One function for each family of ops. It writes a statement, and gives the expression of its result."""

import math

from random_programs.writer import ANY, FLOATS, INTEGERS, MAX_ELEMENTS, NUMBERS, listed

OPERATIONS = {}  # by name: the function, how often it is chosen, and whether it is differentiable


def operation(weight, smooth=True):
    return lambda write: OPERATIONS.setdefault(write.__name__, (write, weight, smooth))[0]


def _calls(names, arguments):
    return [f"jt.{name}({arguments})" for name in names.split()]


_SMOOTH_FORMS = [
    *_calls("tanh sigmoid sin cos arctan arcsinh erf erfc softplus log_sigmoid silu gelu elu", "{a}"),
    *_calls("relu leaky_relu abs negative square", "{a}"),
    *_calls("exp exp2 expm1 sinh cosh", "jt.clip({a}, -3, 2)"),
    *_calls("log log2 log10 log1p sqrt rsqrt cbrt reciprocal arccosh", "jt.abs({a}) + 1.5"),
    *_calls("arcsin arccos arctanh tan", "jt.clip({a}, -0.75, 0.75)"),
    *_calls("logaddexp hypot arctan2", "{a}, jt.abs({b}) + 1"),
    *["jt.power(jt.abs({a}) + 1, jt.tanh({b}))", "{a} / (jt.abs({b}) + 1)", "jt.power({a}, 3)"],
    "jt.map(lambda p, q: jnp.where(p > q, p * 2, jnp.tanh(q) - p), {a}, {b})",
]
_ARITHMETIC_FORMS = ["{a} + {b}", "{a} - {b}", "{a} * {b}", "{a} + {b} * 2", "{a} + 1", "{a} + {s}"]
_ARITHMETIC_FORMS += [*_calls("minimum maximum", "{a}, {b}"), "jt.where({a} > {b}, {a}, {b} * 3)"]
_STEP_FORMS = [
    *_calls("floor ceil trunc round sign isnan isinf isfinite", "{a}"),
    "jt.copysign({a}, {b} + 0.125)",
]
_INTEGER_FORMS = [
    *_calls("floor_divide mod fmod", "{a}, jt.bitwise_or({b}, 1)"),
    *_calls("left_shift right_shift", "{a}, jt.bitwise_and({b}, 3)"),
    *_calls("bitwise_and bitwise_or bitwise_xor", "{a}, {b}"),
    *_calls("invert abs sign negative", "{a}"),
]
_TEST_FORMS = _calls("equal not_equal less less_equal greater greater_equal", "{a}, {b}")
_LOGIC_FORMS = [*_calls("logical_and logical_or logical_xor maximum", "{a}, {b}"), "jt.logical_not({a})"]


def _elementwise(w, forms, dtypes):
    form, a = w.one_of(*forms), w.pick(dtypes, (0, 1, 2, 2, 2, 3, 4)[w.chance(0.9) or not w.tensors :])
    return form.format(a=a, b="{b}" in form and w.beside(a), s="{s}" in form and _scalar_beside(w, a))


def _scalar_beside(w, a):
    """The model's own scalars have no type, so they take that of `a`."""
    if not w.smooth and w.chance(0.5):
        return w.typed_scalar(1)
    return _full((), w.scalar(1), w.type_of(a))


@operation(16)
def arithmetic(w):
    return _elementwise(w, _ARITHMETIC_FORMS, FLOATS if w.smooth else NUMBERS)


@operation(6)
def function(w):
    return _elementwise(w, _SMOOTH_FORMS, FLOATS)


@operation(5, smooth=False)
def discrete(w):
    families = (
        (_STEP_FORMS, FLOATS),
        (_INTEGER_FORMS, INTEGERS),
        (_TEST_FORMS, NUMBERS),
        (_LOGIC_FORMS, ["bool"]),
    )
    return _elementwise(w, *w.one_of(*families))


@operation(3, smooth=False)
def astype(w):
    a = w.pick(NUMBERS)
    return w.one_of(
        lambda: f"{w.pick()}.astype({w.one_of(*ANY)})", lambda: f"{a} + {w.beside(a, w.dtype())}"
    )()


@operation(3)
def where(w):
    a = w.pick()
    test = w.condition() if w.chance(0.5) else w.beside(a, "bool")
    return f"jt.where({test}, {a}, {w.beside(a)})"


@operation(2)
def create(w):
    shape = w.sizes(w.between(1, 3))
    return w.one_of(
        lambda: _full(shape, w.scalar(1), w.dtype()),
        lambda: f"jt.broadcast_to(jt.arange({shape[-1]}), {shape}).astype({w.dtype()})",
        lambda: w.new_tensor(shape, w.dtype(ANY)),
        lambda: f"jt.fill(constant({shape}, {w.dtype()}))",
    )()


def _resized(w, shape):
    return [size if w.chance(0.5) else w.between(min(size, 1), size + 2) for size in shape]


@operation(8)
def view(w):
    return w.window(a := w.pick(), _resized(w, w.shape(a)))


@operation(4)
def fill(w):
    return f"jt.fill({w.pick()}, {w.between(0, 1)})"


@operation(6)
def assemble(w, dst=None):
    dst = dst or w.pick()
    src = w.shaped(_resized(w, w.shape(dst)), w.type_of(dst) or "i32")
    offsets = [w.offset(have - want) for have, want in zip(w.shape(dst), w.shape(src))]
    add = w.type_of(dst) in NUMBERS and w.chance(0.3)
    return f"jt.assemble({dst}, {src}, {listed(offsets)}{', add=True' * add})"


def _index(w, shape, negative):
    """An index, and a static shape that holds what it selects."""
    items, sizes = [], []
    for size in shape:
        if (kind := w.one_of("all", "all", "slice", "slice", "ds", "int")) == "int" and sizes:
            items.append(f"last({w.between(-2, -1)})" if w.chance(0.2) else w.natural(max(size - 1, 0)))
        elif kind == "ds":
            sizes.append(w.between(1, size + 1))
            items.append(f"jt.ds({w.offset(size - sizes[-1])}, {sizes[-1]})")
        else:
            ends = [w.between(-size * negative, size + 1) if w.chance(0.5) else None for _ in range(2)]
            step = w.one_of(None, None, 2, 3, -1, -2)
            span = slice(*ends, step) if kind == "slice" else slice(None)
            span = span if range(size)[span] else slice(*ends[::-1], step)
            items.append(":".join("" if n is None else str(n) for n in (span.start, span.stop, span.step)))
            sizes.append(len(range(size)[span]))
    return ", ".join(items) + ",", sizes


@operation(4)
def get_item(w):
    a, negative = w.pick(), w.chance(0.3)
    index, sizes = _index(w, w.shape(a), negative)
    # The static shape of a slice from the end depends on what is known of the box, so it is pinned.
    return f"jt.view({a}[{index}], {tuple(sizes)}, {(0,) * len(sizes)})" if negative else f"{a}[{index}]"


@operation(3)
def set_item(w, dst=None):
    dst = dst or w.pick(NUMBERS)
    index, sizes = _index(w, w.shape(dst), negative := w.chance(0.2))
    value = 3 if negative else w.shaped(sizes[w.one_of(0, 0, 1) :], w.type_of(dst))
    return f"{dst}.at[{index}].{w.one_of('set', 'add')}({value})"


def _axis(w, name):
    return w.between(0, len(w.shape(name)) - 1)


@operation(6)
def rearrange(w):
    shape, axis = w.shape(a := w.pick()), _axis(w, a)
    forms = [f"jt.transpose({a}, {tuple(w.random.sample(range(len(shape)), len(shape)))})"] * 3
    forms += [f"jt.flip({a}, {axis})", f"jt.{w.one_of('swapaxes', 'moveaxis')}({a}, {axis}, {_axis(w, a)})"]
    if len(shape) < 4:
        forms += [f"jt.expand_dims({a}, {axis})", f"jt.broadcast_to({a}, {(w.between(1, 3), *shape)})"]
    if 1 in shape:
        forms += [f"jt.squeeze({a}, {shape.index(1)})"] * 2
        forms += [f"jt.broadcast_to({a}, {tuple(n if n != 1 else w.between(1, 9) for n in shape)})"] * 2
    return w.one_of(*forms)


@operation(3)
def reshape(w):
    shape = w.shape(a := w.pick())
    if len(shape) > 1 and (size := math.prod(shape)) and w.chance(0.5):
        lengths = listed([w.length(shape[0]), *[None] * (len(shape) - 1)])
        rows = f"jt.view(jt.fill({a}), {shape}, {(0,) * len(shape)}, valid={lengths})"
        return f"jt.reshape({rows}, {(shape[0] * shape[1], *shape[2:])})"
    size, factors = math.prod(shape), []
    for _ in range(w.between(0, 2)):
        factors.append(w.one_of(*(n for n in range(1, 65) if size % n == 0)))
        size //= factors[-1]
    return f"jt.reshape(jt.fill({a}), {tuple(w.random.sample([*factors, size], len(factors) + 1))})"


@operation(4)
def join(w):
    shape, axis = w.shape(a := w.pick(ranks=(1, 2, 2, 3))), _axis(w, a)
    other = (*shape[:axis], w.between(1, 9), *shape[axis + 1 :])
    widths = tuple((w.between(0, 2), w.between(0, 3)) for _ in shape)
    return w.one_of(
        lambda: f"jt.concatenate([{a}, {w.shaped(other, w.type_of(a))}{f', {a}' * w.chance(0.2)}], {axis})",
        lambda: f"jt.stack([{a}, {w.shaped(shape, w.type_of(a))}], {axis})",
        lambda: f"jt.split({a}, [{w.between(0, shape[axis])}], {axis})[{w.between(0, 1)}]",
        lambda: f"jt.pad({a}, {widths}, constant_values=1)",
        lambda: f"jt.{w.one_of('tril', 'triu')}({w.pick(ranks=(2, 3))}, {w.scalar(1)} % 5 - 2)",
    )()


def _reduction(w, name, a, operand="{}", one_axis=False):
    rank = len(w.shape(a))
    axes = (
        _axis(w, a) if one_axis or w.chance(0.7) else tuple(w.random.sample(range(rank), w.between(1, rank)))
    )
    return f"jt.{name}({operand.format(a)}, {axes}, keepdims={w.chance(0.6)})"


@operation(9)
def reduce(w):
    if (name := w.one_of("sum", "sum", "sum", "max", "min", "prod", "mean", "var", "logsumexp")) == "prod":
        return _reduction(w, name, w.pick(FLOATS), "jt.clip({}, -1.25, 1.25)")
    return _reduction(w, name, w.pick(NUMBERS if name in ("sum", "max", "min") else FLOATS))


@operation(2, smooth=False)
def search(w):
    name = w.one_of("argmax", "argmin", "any", "all", "std")
    return _reduction(w, name, w.pick(FLOATS if name == "std" else NUMBERS), one_axis="arg" in name)


@operation(4)
def scan(w):
    axis = _axis(w, a := w.pick(FLOATS))
    forms = [*_calls("softmax softmax log_softmax", f"jt.minimum({a}, 30), {axis}")]
    forms.append(f"jt.cumprod(jt.clip({a}, -1.25, 1.25), {axis})")
    axis = _axis(w, a := w.pick(NUMBERS))
    return w.one_of(*forms, f"jt.cumsum({a}, {axis})", f"jt.cumsum({a}, {axis}, reverse=True)")


@operation(3)
def sort(w):
    axis, largest = _axis(w, a := w.pick(NUMBERS)), w.chance(0.5)
    best = f"jt.topk({a}, {w.between(1, min(w.shape(a)[axis] + 1, 20))}, {axis}, {largest})"
    forms = [f"{best}[0]", f"jt.sort({a}, {axis}, descending={largest})"]
    return w.one_of(
        *forms, *[f"{best}[1]", f"jt.argsort({a}, {axis}, descending={largest})"] * (not w.smooth)
    )


def _indices(w, shape, size):
    if w.chance(0.3) and not w.smooth:
        return w.shaped(shape, w.dtype(INTEGERS))
    return _table(w, shape, size)


def _table(w, shape, size):
    table = w.table(tuple(shape), -1, size)
    return w.window(table, shape) if w.chance(0.3) else table


@operation(3)
def gather(w):
    shape, axis = w.shape(a := w.pick(ranks=(1, 2, 2, 3))), _axis(w, a)
    along = (*shape[:axis], w.between(1, 20), *shape[axis + 1 :])
    name, picks = w.one_of(("take", along[axis : axis + 1]), ("take", (2, 3)), ("take_along_axis", along))
    if w.chance(0.1):
        return f"{a}[{_table(w, along[axis : axis + 1], shape[0])}]"
    if w.chance(0.1):
        return f"jt.one_hot({_indices(w, shape[:2], 5)}, 5)"
    return f"jt.{name}({a}, {_indices(w, picks, shape[axis])}, {axis}, fill_value={w.between(0, 1)})"


@operation(2)
def scatter(w, dst=None):
    shape, axis = w.shape(dst := dst or w.pick(NUMBERS)), _axis(w, dst)
    along = (*shape[:axis], w.between(1, 6), *shape[axis + 1 :])
    indices = _indices(w, w.one_of(along, along[axis : axis + 1]), shape[axis])
    name = w.one_of("scatter", "scatter_add")
    if axis == 0 and w.chance(0.3):
        rows = _table(w, along[:1], shape[0])
        return f"{dst}.at[{rows}].{w.one_of('set', 'add')}({w.shaped(along, w.type_of(dst))})"
    return f"jt.{name}({dst}, {indices}, {w.shaped(along, w.type_of(dst))}, {axis})"


def _layout(w, dtype):
    return "native" if "64" in dtype else w.one_of("native", "nz")


def _weights(w, shape, dtype):
    if len(shape) > 1 and math.prod(shape) and w.chance(0.35):
        return w.array(tuple(shape), dtype, layout=_layout(w, dtype))
    return w.shaped(shape, dtype)


@operation(9)
def matmul(w):
    shape = w.shape(a := w.pick((*FLOATS, "i8", "i32", "f8")))
    dtype, columns = w.type_of(a), min(w.size(), MAX_ELEMENTS // max(*shape, math.prod(shape[:-1]), 1) + 1)
    if len(shape) == 1 or w.chance(0.1):
        return f"{a} @ {w.shaped(shape[-1:] if len(shape) > 1 else (shape[0], columns), dtype)}"
    swap_a, swap_b = w.chance(0.2), w.chance(0.3)
    batch = [w.one_of(1, size) for size in shape[:-2]][w.one_of(0, 0, 1, 2) :]
    b = _weights(w, [*batch, *[shape[-1 - swap_a], columns][:: -1 if swap_b else 1]], dtype)
    narrow = f", out_dtype={dtype}" * (dtype in FLOATS and w.chance(0.2))
    return f"jt.matmul({a}, {b}{', transpose_a=True' * swap_a}{', transpose_b=True' * swap_b}{narrow})"


@operation(1)
def online_softmax(w):
    (rows, keys), width = w.shape(first := w.pick(["f32"], [2])), w.between(1, 20)

    def updated(state, scores):
        values = w.shaped((keys, width), "f32")
        return f"jt.softmax_update({state}, jt.clip({scores}, -30, 30), jt.clip({values}, -30, 30))"

    state, second = (
        updated(start := f"jt.softmax_init({(rows, width)})", first),
        w.shaped((rows, keys), "f32"),
    )
    both = f"jt.softmax_merge({state}, {updated(start, second)})" if w.chance(0.5) else updated(state, second)
    return f"{both}.result()"


@operation(1)
def pack(w):
    a = w.pick(NUMBERS, (2, 3))
    return f"jt.unpack(jt.pack({a}, {_layout(w, w.type_of(a))!r}))"


@operation(2)
def conv2d(w):
    groups, dtype, nhwc = w.one_of(1, 1, 2, 3), w.dtype((*FLOATS, "i8")), w.chance(0.5)
    taps, stride, dilation = (tuple(w.between(1, most) for _ in range(2)) for most in (3, 2, 2))
    inputs, outputs = w.one_of(1, 2, 3, 8), w.one_of(1, 2, 5, 17)
    image = [w.between(1, 3), groups * inputs, w.between(5, 9), w.between(5, 20)]
    kernel = [groups * outputs, inputs, *taps]
    x = w.shaped([image[axis] for axis in (0, 2, 3, 1)] if nhwc else image, dtype)
    weights = w.array(tuple(kernel[axis] for axis in ((2, 3, 1, 0) if nhwc else range(4))), dtype)
    bias = w.shaped(kernel[:1], dtype) if w.chance(0.3) else None
    padding = w.one_of("same", tuple((w.between(0, 2), w.between(0, 2)) for _ in range(2)))
    options = f"{stride=}, {padding=}, {dilation=}, {groups=}, layout={'NHWC' if nhwc else 'NCHW'!r}"
    return f"jt.conv2d({x}, {weights}, {bias}, {options})"


def _full(shape, scalar, dtype):
    """A negative constant in an unsigned type is an error, as in JAX."""
    return f"jt.full({shape}, {scalar}{' % 100' * dtype.startswith('u')}, {dtype})"
