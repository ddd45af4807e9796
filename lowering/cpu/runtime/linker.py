"""Turns a kernel's ELF object into one run of bytes that works at any page boundary.

Linking ahead of time lets native code load a kernel by copying it, with neither LLVM nor Python.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

from jtile.primitives.errors import UnsupportedError

_SYMBOLS, _RELOCATIONS = 2, 4  # types of section
_ALLOCATED = 2  # a section's flag

# The relocations that position-independent code has, by their numbers in the x86-64 and AArch64 ABIs.
_RELATIVE = {2, 4, 261}
_BRANCHES = {282, 283}
_PAGE = 275
_WITHIN_PAGE = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}  # with the low bits that each leaves out


class Image(NamedTuple):
    code: bytes
    functions: dict[str, int]  # where each starts


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


def link(elf: bytes) -> Image:
    [table], [count] = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<H", elf, 0x3C)
    sections = [_Section(*struct.unpack_from("<IIQQQQIIQQ", elf, table + 64 * n)) for n in range(count)]

    def content(section: _Section) -> bytes:
        return elf[section.offset : section.offset + section.size]

    code, starts = bytearray(), {}
    for number, section in enumerate(sections):
        if section.flags & _ALLOCATED:
            code += bytes(-len(code) % max(section.alignment, 1))
            starts[number] = len(code)
            code += content(section)

    symbols = next(section for section in sections if section.type == _SYMBOLS)
    strings, names, places = content(sections[symbols.link]), [], []
    for name, _, _, home, value, _ in struct.iter_unpack("<IBBHQQ", content(symbols)):
        names.append(strings[name : strings.index(0, name)].decode())
        places.append(starts[home] + value if home in starts else None)

    for section in sections:
        if section.type == _RELOCATIONS and section.info in starts:
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", content(section)):
                if (place := places[symbol]) is None:
                    raise UnsupportedError(f"on this CPU the kernel would have to call `{names[symbol]}`")
                _relocate(code, kind, starts[section.info] + offset, place + addend)
    return Image(bytes(code), {name: at for name, at in zip(names, places) if at is not None})


def _relocate(code: bytearray, kind: int, at: int, target: int) -> None:
    """Makes the 32 bits at `at` refer to `target`."""
    [word] = struct.unpack_from("<I", code, at)
    if kind in _RELATIVE:
        word = (target - at) % 2**32
    elif kind in _BRANCHES:
        word |= (target - at) // 4 % 2**26
    elif kind == _PAGE:
        pages = ((target >> 12) - (at >> 12)) % 2**21
        word |= (pages & 3) << 29 | (pages >> 2) << 5
    else:
        word |= (target % 4096) >> _WITHIN_PAGE[kind] << 10
    struct.pack_into("<I", code, at, word)
