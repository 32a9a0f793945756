"""The launcher's extension, and the setuptools commands that build the wheel and the sdist."""

import os
import shutil
import sysconfig
from pathlib import Path
from typing import Any

import torch
from setuptools import Extension
from setuptools.command.build_py import build_py
from setuptools.command.sdist import sdist
from torch.utils import cpp_extension

from build_support import ROOT, BuildError, records, third_party, toolchain


def launcher_extension() -> Extension:
    """`deep_gemm._C`. It links to neither torch nor CUDA, so one build serves every torch and imports anywhere."""
    # CUDAExtension raises under a CPU-only torch, and where no toolkit is installed.
    has_toolkit = torch.version.cuda and cpp_extension.CUDA_HOME
    make_extension: Any = cpp_extension.CUDAExtension if has_toolkit else cpp_extension.CppExtension
    optimization = ["-O0", "-g", "-UNDEBUG"] if os.environ.get("DEBUG") == "1" else ["-O2", "-g0"]
    extension = make_extension(
        "deep_gemm._C",
        sources=sorted(f"csrc/{source.name}" for source in (ROOT / "csrc").glob("*.cpp")),
        define_macros=[("FMT_HEADER_ONLY", "1")],
        extra_compile_args=["-std=c++17", "-fvisibility=hidden", "-Wall", "-Wextra", *optimization],
    )
    extension.libraries = ["dl"]
    extension.library_dirs = []
    return extension


class BuildLauncher(cpp_extension.BuildExtension):
    """Finds the headers and compiles with ninja, which reads MAX_JOBS and skips what is up to date."""

    def build_extensions(self) -> None:
        cuda_include = toolchain.find_cuda_include()
        if cuda_include is None:
            raise BuildError(
                "no cuda.h of CUDA 12.3 or newer was found. Run `pip install nvidia-cuda-runtime`, or set CUDA_HOME"
            )
        third_party.cutlass_include()  # A build in place compiles its kernels against this folder.
        for extension in self.extensions:
            extension.include_dirs[:0] = [str(third_party.fmt_include()), str(cuda_include)]

        # An editable install would use a new folder, and so compile everything again.
        self.build_temp = str(ROOT / "build" / f"temp.{sysconfig.get_config_var('SOABI')}")
        os.environ.update(toolchain.compiler_environment(Path(self.build_temp, "bin")))
        if not cpp_extension.is_ninja_available():
            raise BuildError("ninja was not found. Run `pip install ninja`")
        self.use_ninja = self.force = True  # Torch may have looked for ninja before it was on PATH.
        super().build_extensions()


class BuildPackage(build_py):
    """Adds to the Python files all that the installed package needs to compile its kernels."""

    def run(self) -> None:
        if self.editable_mode:
            super().run()
            return
        package = Path(self.build_lib, "deep_gemm")
        shutil.rmtree(package, ignore_errors=True)  # An earlier build may hold files that have since been deleted.
        super().run()
        for library in ("cute", "cutlass"):
            shutil.copytree(third_party.cutlass_include() / library, package / "include" / library)
        shutil.copytree(third_party.FOLDER / "licenses", package / "licenses")
        records.write_records(package, self.distribution.get_version())


class BuildSourceArchive(sdist):
    """Fills third-party/ first, so that the sdist builds offline."""

    def run(self) -> None:
        third_party.cutlass_include()
        third_party.fmt_include()
        super().run()
