"""A machine of its own for each test: a home folder, a cache, and a fake nvcc that answers at once."""

import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from deep_gemm.jit import key

HERE = Path(__file__).parent
PACKAGE = Path(key.__file__).parents[1]


class Machine:
    def __init__(self, root):
        self.root, self.cache, self.site, self.temp = root, root / "cache", root / "site", root / "temp"
        self.nvcc = self.install_nvcc(root / "bin")
        self._children = []
        for folder in self.site, self.temp, root / "home":
            folder.mkdir()
        (root / "compiles").touch()
        # PATH has only what the fake needs, so that the real machine's compilers stay out of sight.
        for tool in "sed", "cat", "sleep":
            (root / "bin" / tool).symlink_to(shutil.which(tool))
        (root / "bin" / "g++").symlink_to(shutil.which("false"))
        self.environment = {
            "PATH": root / "bin",
            "HOME": root / "home",
            "TMPDIR": self.temp,
            "PYTHONPATH": os.pathsep.join([str(self.site), str(PACKAGE.parent)]),
            "PYTHONWARNINGS": "always::UserWarning",
            "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH"),
            "DG_JIT_CACHE_DIR": self.cache,
            "FAKE_NVCC_STATE": root,
        }

    @staticmethod
    def install_nvcc(folder, version="13.0.1"):
        folder.mkdir(parents=True, exist_ok=True)
        nvcc = Path(shutil.copy(HERE / "fake_nvcc.sh", folder / "nvcc"))
        nvcc.write_text(nvcc.read_text().replace("13.0.1", version))
        return nvcc

    def install_package(self, folder):
        """A copy of the package, laid out as a wheel has it. Returns the folder of its headers."""
        shutil.copytree(PACKAGE, folder / "deep_gemm", ignore=shutil.ignore_patterns("*.so", "cute", "cutlass"))
        include = folder / "deep_gemm" / "include"
        for library in "cute", "cutlass":
            (include / library).symlink_to(key.cutlass_folder() / library)
        self.environment["PYTHONPATH"] = folder
        return include / "deep_gemm"

    def use_real_compilers(self):
        self.environment |= {name: os.environ.get(name) for name in ("PATH", "CUDA_HOME", "CUDA_PATH")}
        self.environment["REAL_COMPILERS"] = 1

    def start(self, program, **variables):
        """Runs `program` in a new process, after child.py. A variable given as None is unset."""
        environment = {name: str(value) for name, value in (self.environment | variables).items() if value is not None}
        command = [sys.executable, HERE / "child.py", textwrap.dedent(program)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self._children.append(subprocess.Popen(command, env=environment, cwd=self.root, text=True, **pipes))
        return self._children[-1]

    def finish(self, child, status=0):
        stdout, stderr = child.communicate(timeout=120)
        assert child.returncode == status, stdout + stderr
        return subprocess.CompletedProcess(child.args, status, stdout, stderr)

    def run(self, program, status=0, **variables):
        return self.finish(self.start(program, **variables), status)

    def error(self, program, **variables):
        """The message of the JitError that ends `program`."""
        stderr = self.run(program, status=1, **variables).stderr
        assert "deep_gemm.errors.JitError: " in stderr
        return stderr.rpartition("deep_gemm.errors.JitError: ")[2]

    def command(self, *arguments, status=0, **variables):
        return self.run(f"command(*{list(map(str, arguments))})", status, **variables)

    def compiles(self):
        """The kernel's name, the process id and the arguments of each compile that the fake has started."""
        return [line.split() for line in (self.root / "compiles").read_text().splitlines()]

    def compiled(self):
        return sorted(name for name, *_ in self.compiles())

    def entries(self):
        return sorted(self.cache.rglob("*.kernel"))

    def hold_compiles(self):
        (self.root / "hold").touch()

    def release_compiles(self):
        (self.root / "hold").unlink(missing_ok=True)

    def wait_for_compiles(self, count):
        wait_for(lambda: len(self.compiles()) >= count)

    def wait_until_no_compile_is_left(self):
        wait_for(lambda: not any(is_running(pid) for _, pid, *_ in self.compiles()) and not any(self.temp.iterdir()))

    def close(self):
        self.release_compiles()
        for child in self._children:
            if child.returncode is None:
                child.kill()
                child.communicate()


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in [folder, *folder.rglob("*")]}


def warnings_in(result):
    return [line.partition("JitWarning: ")[2] for line in result.stderr.splitlines() if "JitWarning: " in line]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
