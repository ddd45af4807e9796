"""Programs as JSON."""

import collections
import copy
import dataclasses
import json
import random
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from guard_pages import guarded
from support import assert_close, f64, uniform

import jtile as jt

STORED = Path(__file__).parents[1] / "data" / "program_v1.json"
Totals = collections.namedtuple("Totals", "rows count")
BIAS = uniform(8, seed=1)
X, W, LENGTHS = uniform((6, 8)), uniform((8, 8), seed=2), np.array([3, 8, 0, 5, 1, 7], np.int32)


@jt.kernel(static_argnames="slope")
def ragged_layer(x, weights, lengths, n, *, slope):
    """What `STORED` was made from."""

    def row(i, out):
        v = jt.view(x, (1, 8), (i, 0), valid=(1, jt.read(lengths, i)))
        with jt.tiles(cube=(1, 8, (4, 8))), jt.fuse():
            y = jt.leaky_relu(v @ weights["w"] + BIAS, slope)
        y = jt.cond(jt.is_loop_end(i), lambda: jt.map(lambda a: jnp.where(a > 0, a**2, -a), y), lambda: y)
        return jt.assemble(out, y, (i, 0))

    out = jt.loop(0, n, row, jt.zeros(x.shape), unroll=2, name="rows")
    count = jt.while_loop(lambda c: c * c < n, lambda c: c + 1, 0)
    return {
        "out": jt.concatenate([out, jt.softmax(out)]),
        "totals": Totals(jt.sum(out, 1), count),
        "none": None,
    }


def assert_is_ragged_layer(program, n):
    y = np.where(np.arange(8) < LENGTHS[:, None], f64(X), 0) @ W + BIAS
    y = np.where(y > 0, y, y / 4) * (np.arange(6) < n)[:, None]
    y[n - 1] = np.where(y[n - 1] > 0, y[n - 1] ** 2, -y[n - 1])
    got = program(X, {"w": jt.pack(W, "nz")}, LENGTHS, n=n)
    assert_close(got["out"], np.concatenate([y, np.exp(y) / np.exp(y).sum(1, keepdims=True)]))
    assert_close(got["totals"].rows, y.sum(1))
    assert (got["totals"].count, got["none"]) == (np.ceil(np.sqrt(n)), None)


def trace_ragged_layer():
    return ragged_layer.trace(X, {"w": jt.pack(W, "nz")}, LENGTHS, 0, slope=0.25)


def round_trip(fn, *args):
    text = jt.kernel(fn).trace(*args).to_json()
    program = jt.Program.from_json(text)
    assert program.to_json() == text
    return program


def test_round_trip_keeps_text_hints_and_results(backend):
    text = trace_ragged_layer().to_json()
    program = jt.Program.from_json(text, backend=backend)
    assert program.to_json() == text
    [product] = [eqn for eqn in program.jaxpr.walk() if eqn.primitive.name == "matmul"]
    assert product.hints.cube == ((1, 1), (8, 8), (4, 8)) and product.hints.fuse
    for n in 3, 6:
        assert_is_ragged_layer(program, n)


def test_a_file_of_version_1_still_runs():
    assert_is_ragged_layer(jt.Program.from_json(STORED.read_text()), 5)


def test_special_constants_and_packed_results_survive():
    mask, halves = np.array([True, False]), np.array([np.nan, -0.0], jnp.bfloat16)
    fn = lambda x: (jt.where(mask, x, -np.inf), halves, jt.full(2, -0.0), jt.pack(x[None], "nz"))  # noqa: E731
    masked, same, zeros, packed = round_trip(fn, X[0, :2])(X[0, :2])
    assert masked.tolist() == [X[0, 0], -np.inf] and np.signbit(zeros).all()
    assert np.asarray(same).tobytes() == halves.tobytes()
    np.testing.assert_array_equal(jt.unpack(packed), X[:1, :2])


def test_shared_scalar_expressions_stay_small():
    def collatz(n):
        for _ in range(40):
            n = jt.where(n % 2 == 1, (3 * n + 1) % 1000, n // 2)
        return n

    expected = 27
    for _ in range(40):
        expected = (3 * expected + 1) % 1000 if expected % 2 else expected // 2
    program = round_trip(collatz, 0)
    assert len(program.to_json()) < 20_000 and program(27) == expected


def test_64_bit_programs_need_64_bit_mode():
    with jax.enable_x64(True):
        text = jt.kernel(lambda x: x / 3).trace(np.ones(2)).to_json()
    program = jt.Program.from_json(text)
    with pytest.raises(jt.DTypeError, match="enable_x64"):
        program(np.ones(2))
    with jax.enable_x64(True):
        assert program(np.ones(2)).tolist() == [1 / 3] * 2


def test_own_classes_may_be_arguments_but_not_results():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Pair:
        a: object
        b: object

    assert_close(round_trip(lambda pair: pair.a - pair.b, Pair(X, X))(Pair(X, 3 * X)), -2 * X)
    with pytest.raises(jt.FormatError, match="cannot rebuild a Pair"):
        jt.kernel(lambda x: Pair(x, x)).trace(X).to_json()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "is a str"),
        ("", "truncated or malformed"),
        ("[]", "not a jtile program"),
        ('{"format": "jtile.program", "version": 2}', "version 2.*upgrade"),
        ('{"format": "jtile.program", "version": 1}', "'x64' is missing"),
        ("[" * 301 + "0" + "]" * 301, "deeper than the limit of 300"),
        ("[" * 1_000_000, "deeper than the limit of 300"),
        ("[" + "0," * 2_000_000 + "0]", "2000000 values"),
        ("9" * 10_000, "malformed"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_not_a_program_is_refused(text, message):
    with pytest.raises(jt.FormatError, match=message):
        jt.Program.from_json(text)


def test_every_truncation_is_refused():
    text = STORED.read_text().strip()
    for end in range(0, len(text), 7):
        with pytest.raises(jt.FormatError):
            jt.Program.from_json(text[:end])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"op":"matmul"', '"op":"launch"', "one of"),
        ('"name":"leaky_relu"', '"name":"__import__"', "the name of an elementwise op"),
        ('["integer_pow"', '["pure_callback"', "an elementwise `lax` primitive"),
        ('"name":"x","dtype":"float32"', '"name":"x","dtype":"int32"', "differ"),
        ('"name":"x","dtype":"float32"', '"name":"x","dtype":"object"', "dtype"),
        ('"shape":[1,8],"offsets"', '"shape":[1,7],"offsets"', "op .*do not contract"),
        ('"shape":[1,8],"offsets"', '"shape":[1,-8],"offsets"', "an integer from 0"),
        ('"shape":[1,8],"offsets"', '"shape":[1073741824,1073741824],"offsets"', "at most"),
        ('"trips":"n"', '"trips":"i"', "in scope"),
        ('"parallel":null', '"parallel":null,"shared":[0]', "shared"),
        ('"shape":[8],"data"', '"shape":[1,8],"data":"AAAA","old"', "invalid"),
    ],
)
def test_ill_formed_programs_are_refused(old, new, message):
    assert old in STORED.read_text()
    with pytest.raises(jt.FormatError, match=message):
        jt.Program.from_json(STORED.read_text().replace(old, new))


def test_a_stored_body_cannot_shrink_its_carry():
    def copies(x, n):
        return jt.loop(0, 2, lambda i, _: jt.fill(jt.view(x, x.shape, (0, 0), valid=(n + i, None)), 7), x)

    document = json.loads(jt.kernel(copies).trace(X, 0).to_json())
    body = document["body"]["ops"][0]["params"]["body"]
    body["results"] = next(op["defines"] for op in body["ops"] if op["op"] == "view")
    result = jt.Program.from_json(json.dumps(document))(X, 1)
    np.testing.assert_array_equal(result, X * (np.arange(6) < 2)[:, None])


def test_stored_offsets_cannot_wrap_into_range():
    document = json.loads(jt.kernel(lambda x, n: jt.view(x, (2, 8), (n, 0))).trace(X, 0).to_json())
    view = document["body"]["ops"][0]
    view["let"], view["params"]["offsets"] = (
        {"%a": ["mul", "n", 2**62], "%b": ["add", "%a", 2**62]},
        ["%b", 0],
    )
    with guarded():
        program = jt.Program.from_json(json.dumps(document))
        assert not program(X, 0).any() and not program(X, 1).any()


def mutated(document, rng):
    """A copy with one value changed, deleted or taken from elsewhere in it."""
    document, places = copy.deepcopy(document), []
    pending = [document]
    while pending:
        node = pending.pop()
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            places.append((node, key))
            pending += [node[key]] if isinstance(node[key], dict | list) else []
    node, key = rng.choice(places)
    alike = [other[at] for other, at in places if type(other[at]) is type(node[key])]
    if rng.random() < 0.1:
        del node[key]
    else:
        odd = [None, True, -1, 0, 1, 2, 7, 2**63, -(2**70), 1.5, "", "n", [], {}]
        node[key] = copy.deepcopy(rng.choice(rng.choice([odd, alike, alike])))
    return document


def test_a_damaged_file_is_refused_or_runs_within_its_arrays():
    document, rng, loaded = json.loads(STORED.read_text()), random.Random(0), []
    for _ in range(300):
        try:
            loaded.append(jt.Program.from_json(json.dumps(mutated(document, rng))))
        except jt.FormatError:
            continue
    original = str(jt.Program.from_json(STORED.read_text()))
    changed = [program for program in loaded if str(program) != original]
    assert 5 <= len(changed) < 150
    with guarded():
        for program in changed[:5]:
            shapes = [var.aval for var in program.jaxpr.invars]
            jax.block_until_ready(program.run_flat(*(np.ones(x.shape, x.dtype) for x in shapes)))
