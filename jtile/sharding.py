"""Kernel calls on several devices. Under `shard_map`, results vary over any mesh axis that operands do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import ManualAxisType, NamedSharding, PartitionSpec

from jtile.primitives.ir import Var


def _varying(types: Sequence[Any]) -> frozenset[Any]:
    return frozenset().union(*(type_.manual_axis_type.varying for type_ in types))


def varying_alike(arrays: Sequence[Any]) -> list[Any]:
    """`arrays` as a kernel's operands. JAX then sums the cotangent of one that the devices share."""
    types = list(map(jax.typeof, arrays))
    axes = _varying(types)

    def prepared(array: Any, type_: Any) -> Any:
        if any(type_.sharding.spec):  # sharded over an explicit mesh axis
            array = jax.sharding.reshard(array, NamedSharding(type_.sharding.mesh, PartitionSpec()))
        missing = tuple(
            axis for axis in jax.sharding.get_abstract_mesh().axis_names if axis in axes - _varying([type_])
        )
        return lax.pcast(array, missing, to="varying") if missing else array

    return list(map(prepared, arrays, types))


def result_types(operands: Sequence[Any], results: Sequence[Var]) -> list[Any]:
    meshes = [type_.sharding.mesh for type_ in operands if not type_.sharding.mesh.empty]
    sharding = NamedSharding(meshes[0], PartitionSpec()) if meshes else None
    axes = ManualAxisType(varying=_varying(operands))
    return [
        jax.core.ShapedArray(var.aval.shape, var.aval.dtype, sharding=sharding, manual_axis_type=axes)
        for var in results
    ]


def on_one_device(types: Sequence[Any]) -> list[Any]:
    """`types` as the back ends see them."""
    return [jax.core.ShapedArray(type_.shape, type_.dtype, type_.weak_type) for type_ in types]
