"""The sizes that define an instance of Native Sparse Attention."""

from __future__ import annotations

import dataclasses
from typing import Any

import jtile as jt
from jtile.nn.checks import require_count


@dataclasses.dataclass(frozen=True)
class Config:
    block: int = 32  # tokens that one compressed row covers
    stride: int = 16  # tokens from one compressed row to the next
    select_block: int = 64  # tokens in a block that can be selected
    select_count: int = 16  # blocks that a query attends, the forced ones included
    front: int = 1  # first blocks, always attended
    near: int = 2  # last blocks, always attended
    window: int = 512  # last tokens, which the window branch sees

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            require_count(f"Config's {name}", value, least=0 if name in ("front", "near") else 1)
            object.__setattr__(self, name, int(value))
        if self.block % self.stride or self.select_block % self.stride:
            raise jt.ArgumentError(
                f"Config's stride {self.stride} must divide both block {self.block} and "
                f"select_block {self.select_block}"
            )
        if self.chosen < 0:
            raise jt.ArgumentError(
                f"Config's select_count {self.select_count} includes the front {self.front} and "
                f"near {self.near} blocks, so must be at least {self.front + self.near}"
            )

    @property
    def chosen(self) -> int:
        """How many blocks are selected by their scores."""
        return self.select_count - self.front - self.near

    def compressed_rows(self, length: Any) -> Any:
        """How many whole windows `length` tokens hold. It takes ints, arrays, scalars and tensors."""
        rows = (length - self.block) // self.stride + 1
        return jt.maximum(rows, 0) if isinstance(rows, jt.Scalar | jt.Tensor) else rows * (rows > 0)


DEFAULT = Config()


def require_config(config: Any) -> None:
    if not isinstance(config, Config):
        raise jt.DTypeError(f"config must be an `nsa.Config`, but got {config!r:.60}")
