"""The serving engines that load a plug-in of ours, and when a plug-in may act."""

from __future__ import annotations

import logging
import os
import re
from dataclasses import dataclass
from functools import cache
from importlib import metadata

OFF_VARIABLE = "DG_DISABLE_PLUGINS"
PLUGIN_NAME = "deep_gemm"


class Declined(Exception):
    """Leaves something to the client's own code. The message says why."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Declined(otherwise)


def turned_off() -> bool:
    return os.environ.get(OFF_VARIABLE, "0") not in ("", "0")


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


@dataclass(frozen=True)
class Client:
    name: str
    package: str
    series: str  # Another may give a layer an option that we would not see, and so would silently drop.
    group: str  # Of its entry points.
    allow_variable: str  # The client's own list of the plug-ins to load.

    def check(self) -> None:
        """Raises `Declined` unless the plug-in may take over layers of the installed version."""
        require(not turned_off(), f"{OFF_VARIABLE} is set")
        version = installed_version(self.package)
        known = re.fullmatch(rf"{re.escape(self.series)}\.\d+(\.post\d+)?(\+.*)?", version or "")
        require(known, f"the plug-in knows {self.name} {self.series}, and this is {version}")

    def check_loaded(self) -> None:
        """Raises `Declined` if the client would not load the plug-in at all."""
        found = PLUGIN_NAME in metadata.entry_points(group=self.group).names
        require(found, "the plug-in's entry point is missing; install deep_gemm with pip")
        allowed = os.environ.get(self.allow_variable)
        if allowed or (allowed == "" and self is VLLM):  # To SGLang, an empty list means all.
            require(PLUGIN_NAME in map(str.strip, allowed.split(",")), f"{self.allow_variable} leaves out the plug-in")

    def report_taken(self, layers: str) -> None:
        self._log(logging.INFO, f"deep_gemm runs the {layers}. {OFF_VARIABLE}=1 turns that off")

    def report_declined(self, layers: str, reason: Declined) -> None:
        self._log(logging.INFO, f"deep_gemm leaves {layers} to {self.name}: {reason}")

    def report_failure(self, error: Exception) -> None:
        self._log(logging.WARNING, f"deep_gemm's plug-in does not fit this {self.name}: {error!r}")

    def _log(self, level: int, message: str) -> None:
        _log_once(f"{self.package}.deep_gemm", level, message)  # vLLM prints only the loggers below its own.


@cache
def _log_once(logger: str, level: int, message: str) -> None:
    logging.getLogger(logger).log(level, message)


VLLM = Client("vLLM", "vllm", "0.36", "vllm.general_plugins", "VLLM_PLUGINS")
SGLANG = Client("SGLang", "sglang", "1.0", "sglang.srt.plugins", "SGLANG_PLUGINS")
