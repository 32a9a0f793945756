"""The shapes that are timed. Weights are DeepSeek-V3's, unless a suite's name says otherwise."""

from __future__ import annotations

import random
from collections.abc import Iterable
from dataclasses import dataclass

_WEIGHTS = [(2112, 7168), (576, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048)]
# Layers of Llama 3 70B and 8B, Qwen2.5 7B and Qwen3 32B.
_OTHER_WEIGHTS = [(10240, 8192), (4096, 14336), (4608, 3584), (3584, 18944), (5120, 8192), (1280, 8192)]
_SMALL_EXPERTS = [(128, 4, 1536, 2048), (128, 4, 2048, 768), (8, 8, 1536, 4096), (64, 8, 4096, 1024)]  # G, M, N, K.
_EXPERTS = [(4096, 7168), (7168, 2048)]
_ROUTINGS = [(4, 8192), (8, 4096), (32, 256), (32, 48)]  # Groups, and their mean rows.
_MASKED_ROUTINGS = [(6, 1024), (32, 192), (32, 20), (6, 20)]
_K_ROUTINGS = [(4, 8192), (16, 2048)]  # Groups, and their mean K.
# Inner, hidden, experts here and in all: Qwen3-30B-A3B, and an eighth of DeepSeek-V3, cut by columns and by experts.
_LAYERS = [(768, 2048, 128, 128), (256, 7168, 256, 256), (2048, 7168, 32, 256)]
_HEADS = [(128, 512, 128), (8, 4096, 1024)]  # Heads, rank and width.
_TOKENS = [4, 32, 128, 4096]

# What tells apart the kinds that share a suite.
_TAGS = {
    "bf16_masked": "masked ",
    "bf16_k_grouped": "K: ",
    "fp8_heads": "FP8 ",
    "transposed_heads": "T ",
    "skip_head_mid": "skip ",
    "mxfp4_masked": "masked ",
}

CASTS = ("token", "channel", "block", "token+T", "block+T")


@dataclass(frozen=True)
class Case:
    kind: str  # Which builder makes its problem.
    m: int  # With groups, `m` or `k` is the mean size of one.
    n: int
    k: int
    groups: int = 1
    total_groups: int = 0  # Of an expert layer: on all GPUs together.

    @property
    def label(self) -> str:
        if self.kind == "mxfp4_prepare":
            return f"prepare {self.groups}g {self.n}x{self.k}"
        if self.kind in CASTS:
            return f"{self.kind} {self.m}x{self.k}"
        return _TAGS.get(self.kind, "") + self._shape

    @property
    def _shape(self) -> str:
        shape = f"{self.m}x{self.n}x{self.k}"
        share = f"/{self.total_groups}" if self.total_groups > self.groups else ""
        return shape if self.groups == 1 else f"{self.groups}{share}g {shape}"

    def draw(self, mean: int) -> tuple[int, list[int]]:
        """A seed for the data, and group sizes within 30% of `mean`. Cases of one shape get the same."""
        generator = random.Random(self._shape)
        seed = generator.getrandbits(32)
        return seed, [max(1, int(mean * generator.uniform(0.7, 1.3))) for _ in range(self.groups)]


def _dense(rows: Iterable[int], kind: str = "dense", weights: list[tuple[int, int]] = _WEIGHTS) -> list[Case]:
    return [Case(kind, m, n, k) for m in rows for n, k in weights]


def _experts(kind: str, routings: Iterable[tuple[int, int]]) -> list[Case]:
    return [Case(kind, m, n, k, groups) for groups, m in routings for n, k in _EXPERTS]


def _k_grouped(kind: str) -> list[Case]:
    return [Case(kind, m, n, k, groups) for groups, k in _K_ROUTINGS for m, n in _EXPERTS]


SUITES = {
    "decode": _dense([1, 16, 64]),
    "mid": _dense([128, 512]),
    "large": _dense([4096]),
    "other_decode": _dense([3, 44], weights=_OTHER_WEIGHTS),
    "other_mid": _dense([200, 780], weights=_OTHER_WEIGHTS),
    "other_large": _dense([2900], weights=_OTHER_WEIGHTS),
    "contiguous": _experts("contiguous", _ROUTINGS),
    "masked": _experts("masked", _MASKED_ROUTINGS),
    "ragged": _experts("ragged", _ROUTINGS),
    "other_contiguous": [Case("contiguous", m, n, k, groups) for groups, m, n, k in _SMALL_EXPERTS],
    "other_masked": [Case("masked", m, n, k, groups) for groups, m, n, k in _SMALL_EXPERTS],
    "other_wgrad": [Case("wgrad", m, n, 8192) for m, n in _OTHER_WEIGHTS[1:5]],
    "wgrad": [
        *(Case("wgrad", m, n, 4096) for m, n in [(2112, 7168), (24576, 1536), (7168, 2048)]),
        *_k_grouped("k_grouped"),
    ],
    "fine_blocks": [Case("fine_blocks", m, n, k) for m in (16, 128, 4096) for n, k in _EXPERTS],
    "mxfp4": [
        *_dense([1, 16], "mxfp4_dense", [(4096, 7168), (24576, 1536), (7168, 16384)]),
        *_experts("mxfp4_masked", [(32, 4), (32, 13)]),
        *_experts("mxfp4_contiguous", [(32, 256), (16, 512), (8, 1536)]),
    ],
    "mxfp4_prepare": _experts("mxfp4_prepare", [(16, 0)]),
    "bf16": _dense([1, 16, 64, 128, 512, 4096], "bf16"),
    "bf16_grouped": [
        *_experts("bf16_contiguous", _ROUTINGS),
        *_experts("bf16_masked", _MASKED_ROUTINGS),
        *_k_grouped("bf16_k_grouped"),
    ],
    "einsum": [
        *(Case("heads", m, width, rank, heads) for heads, rank, width in _HEADS for m in _TOKENS),
        *(Case("transposed_heads", m, rank, width, heads) for heads, rank, width in _HEADS for m in _TOKENS),
        *(Case("fp8_heads", m, width, rank, heads) for heads, rank, width in _HEADS for m in _TOKENS),
        *(Case("skip_head_mid", m, n, 512) for m in (128, 4096) for n in (8192, 32768)),
    ],
    "moe": [Case("moe", m, *layer) for layer in _LAYERS for m in (1, 8, 64, 512, 4096)],
    "quantize": [Case(cast, 8192, 0, 7168) for cast in CASTS],
    "linear": [Case("linear", 8192, 4096, 7168)],
    "experts": [Case("experts", m, *_LAYERS[0]) for m in (4096, 16384)],
    "logits": [Case("logits", m, n, 128) for m in (2048, 4096) for n in (4096, 16384, 65536)],
    "paged_logits": [Case("paged_logits", m, n, 128, g) for g in (16, 64, 256) for m in (1, 2) for n in (8192, 32768)],
    "prenorm": [Case("prenorm", m, 24, k, g) for g in (1, 16) for m in (16, 128, 1024, 8192) for k in (16384, 28672)],
}
