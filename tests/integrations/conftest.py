import logging

import pytest
import torch

from deep_gemm.integrations import clients


@pytest.fixture
def log(monkeypatch):
    """The lines that the plug-ins log during a test, which also starts with them turned on."""
    torch.manual_seed(0)
    monkeypatch.delenv(clients.OFF_VARIABLE, raising=False)
    clients._log_once.cache_clear()
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    for client in clients.VLLM, clients.SGLANG:
        logger = logging.getLogger(f"{client.package}.deep_gemm")
        logger.setLevel(logging.INFO)
        monkeypatch.setattr(logger, "handlers", [handler])
    return lines
