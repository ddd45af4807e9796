"""A program's JSON document. `docs/formats.md` describes it."""

from __future__ import annotations

import base64
import json
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jtile.arguments import Parameter, signature_of
from jtile.primitives.errors import FormatError, TraceError
from jtile.primitives.ir import Region
from jtile.primitives.program import Traced
from jtile.primitives.storage import fields
from jtile.primitives.storage.fields import expect
from jtile.primitives.storage.reader import load_program, reading
from jtile.primitives.storage.trees import count_leaves, outline, skeleton
from jtile.primitives.storage.writer import dump_program
from jtile.primitives.types import TensorType

FORMAT, VERSION = "jtile.program", 1
_KINDS = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL", "KEYWORD_ONLY", "VAR_KEYWORD")
_SETTLING_ROUNDS = 8


def to_json(name: str, parameters: Sequence[Parameter], traced: Traced, x64: bool) -> str:
    types = [_dump_type(var.aval) for var in traced.program.invars]
    constants = zip(types[len(traced.names) :], traced.captured, strict=True)
    document = {
        "format": FORMAT,
        "version": VERSION,
        "name": name,
        "x64": x64,
        "parameters": [parameter._asdict() for parameter in parameters],
        "inputs": [{"name": name, **type_} for name, type_ in zip(traced.names, types)],
        "results": outline(traced.results),
        **dump_program(traced.program),
        "constants": [{**type_, "data": _dump_array(array, type_["dtype"])} for type_, array in constants],
    }
    skeleton(document["results"])
    # Loading simplifies and renames, so what is written is the form that loading leaves as it is.
    for _ in range(_SETTLING_ROUNDS):
        with jax.enable_x64(x64):
            settled = {**document, **dump_program(_load_region(document))}
        if settled == document:
            break
        document = settled
    fields.parse(text := json.dumps(document, separators=(",", ":")))
    return text


def from_json(text: str | bytes) -> tuple[str, tuple[Parameter, ...], Traced, bool]:
    """The arguments of `to_json`."""
    document = fields.parse(text)
    if type(document) is not dict or document.get("format") != FORMAT:
        raise FormatError(f'this JSON is not a jtile program: it lacks "format": "{FORMAT}"')
    if (version := document.get("version")) != VERSION or type(version) is not int:
        raise FormatError(
            f"the program has format version {version!r:.20}, but this jtile reads {VERSION}; upgrade jtile"
        )
    with reading("its top level"), jax.enable_x64(fields.flag(document["x64"])):
        parameters = fields.sequence(_load_parameter)(document["parameters"])
        signature_of(parameters)
        program, names = _load_region(document), [item["name"] for item in document["inputs"]]
        given = sum(count_leaves(p.given) for p in parameters if not p.static and p.given is not None)
        expect(given == len(names), f"parameters with {len(names)} arrays", given)
        results: Any = jax.tree.structure(skeleton(document["results"]))
        expect(results.num_leaves == len(program.outvars), f"{len(program.outvars)} results", results)
        captured = list(map(_load_array, document["constants"]))
        return (
            fields.text(document["name"]),
            parameters,
            Traced(program, captured, results, names),
            document["x64"],
        )


def _load_region(document: dict[str, Any]) -> Region:
    types = fields.sequence(_load_type)(document["inputs"] + document["constants"])
    with jax.numpy_dtype_promotion("standard"):
        return load_program(document, types, [fields.text(item["name"]) for item in document["inputs"]])


def _load_parameter(data: Any) -> Parameter:
    kind = fields.one_of(*_KINDS)(data["kind"])
    return Parameter(fields.text(data["name"]), kind, fields.flag(data["static"]), data["given"])


def _dump_type(type_: Any) -> dict[str, Any]:
    return {"dtype": type_.dtype.name, "shape": list(type_.shape)}


def _load_type(data: Any) -> TensorType:
    return TensorType(shape := fields.shape(data["shape"]), fields.dtype(data["dtype"]), shape)


def _dump_array(array: Any, dtype: str) -> str:
    if isinstance(array, jax.core.Tracer):
        raise TraceError(
            "the program closes over a traced array, which has no value to save; pass it instead"
        )
    return base64.b64encode(np.asarray(array).astype(dtype).tobytes()).decode()


def _load_array(data: Any) -> np.ndarray:
    type_, raw = _load_type(data), base64.b64decode(fields.typed(str)(data["data"]), validate=True)
    expect(len(raw) == type_.nbytes, f"{type_.nbytes} bytes for a constant {type_}", len(raw))
    stored = np.frombuffer(raw, np.uint8 if type_.dtype == np.bool_ else type_.dtype)
    return stored.astype(type_.dtype).reshape(type_.shape)
