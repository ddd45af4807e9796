"""Rules about the source tree."""

import ast
import importlib.util
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGES = {"primitives": "jtile.primitives", "lowering": "jtile.lowering", "jtile": "jtile"}  # lowest first
SOURCES = [path.relative_to(ROOT) for folder in PACKAGES for path in sorted((ROOT / folder).rglob("*.py"))]


def package_of(path):
    return ".".join([PACKAGES[path.parts[0]], *path.parts[1:-1]])


def imports(path):
    """The full name of everything that a source file imports."""
    for node in ast.walk(ast.parse((ROOT / path).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package_of(path))
            yield from (f"{module}.{alias.name}" for alias in node.names)


def layer(name):
    """How high a dotted name stands; -1 outside jtile."""
    return next(
        (i for i, package in enumerate(PACKAGES.values()) if f"{name}.".startswith(f"{package}.")), -1
    )


def test_imports_run_one_way():
    upward = [
        (str(path), name)
        for path in SOURCES
        for name in imports(path)
        if layer(name) > layer(package_of(path))
    ]
    assert upward == []


def test_private_jax_is_imported_only_by_compat():
    private = [
        (str(path), name)
        for path in SOURCES
        for name in imports(path)
        if name.startswith(("jax.", "jaxlib.")) and "._" in name and path != Path("primitives/compat.py")
    ]
    assert private == []


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert {package_of(path) for path in SOURCES} <= set(listed)


def test_importing_jtile_leaves_mosaic_gpu_alone():
    """On JAX 0.10 it needs a package that JAX does not install."""
    code = "import sys, jtile; assert 'jtile.lowering.gpu.device' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
