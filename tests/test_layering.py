"""Imports point only downward, as the table in docs/design.md says."""

import ast
from pathlib import Path

import deep_gemm

PACKAGE = Path(deep_gemm.__file__).parent
LAYERS = [  # From the bottom.
    {"_C", "_environment", "_version", "errors"},
    {"jit"},
    {"configs"},
    {"runtime"},
    {"reference"},
    {"ops", "activation", "epilogue", "mxfp4"},
    {"compat", "utils", "testing", "logits"},
    {"nn"},
    {"integrations", "__init__"},  # A plug-in hands the whole package to vLLM.
    {"cli", "benchmark", "__main__"},
]
HEIGHTS = {name: height for height, names in enumerate(LAYERS) for name in names}


def imported_parts(file):
    """A public name that is no module counts as `__init__`."""
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{file} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, part, *_ = f"{prefix}{alias.name}.__init__".split(".")
                if package == "deep_gemm":
                    yield part if part in HEIGHTS else "__init__"


def test_imports_point_downward():
    upward = set()
    for file in PACKAGE.rglob("*.py"):
        path = file.relative_to(PACKAGE)
        height = HEIGHTS[path.parts[0].removesuffix(".py")]
        upward |= {(path.as_posix(), part) for part in imported_parts(file) if HEIGHTS[part] > height}
    # `freeze` must keep `save_pretrained` from writing FP8 weights with no scales, if transformers is loaded.
    assert upward == {("nn/guards.py", "integrations")}
