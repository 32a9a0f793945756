"""Version 1 of the formats is released, and must stay readable. Never change these bytes: add a test beside them."""

import hashlib

import pytest

from deep_gemm.jit.bundle import Bundle
from deep_gemm.jit.entry import Entry, UnreadableEntryError

KEY = "000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f"
ENTRY = Entry(KEY, "gemm", "nvcc-13.0.88", "ptxas info", b"\x7fELF\x00\xff")

VERSION_1_ENTRY = (
    b"DGKERNEL"
    + bytes.fromhex("01000000" + "42000000" + KEY)
    + bytes.fromhex("216c45f5e5ccbfb62087d48a4480deaa14b5505934064b8ecb1e6ed277974b99")
    + b'{"name": "gemm", "toolchain": "nvcc-13.0.88", "log": "ptxas info"}'
    + b"\x7fELF\x00\xff"
)
VERSION_1_MANIFEST = b'{"format": 1, "version": "0.1.0+abc1234", "target": "sm_90a", "kernels": 1}'


def test_a_version_1_bundle_opens(tmp_path):
    (tmp_path / "manifest.json").write_bytes(VERSION_1_MANIFEST)
    (tmp_path / "cubins" / "nvcc-13.0.88").mkdir(parents=True)
    (tmp_path / "cubins" / "nvcc-13.0.88" / f"gemm.{KEY}.kernel").write_bytes(VERSION_1_ENTRY)
    bundle = Bundle.open(tmp_path)
    assert bundle.version == "0.1.0+abc1234"
    assert bundle.store.toolchains() == ["nvcc-13.0.88"]
    assert bundle.store.read("nvcc-13.0.88", "gemm", KEY) == ENTRY


def test_entries_are_written_in_version_1():
    assert ENTRY.to_bytes() == VERSION_1_ENTRY


def test_every_flipped_bit_and_every_truncation_is_noticed():
    size, number = len(VERSION_1_ENTRY), int.from_bytes(VERSION_1_ENTRY, "little")
    flipped = [(number ^ 1 << bit).to_bytes(size, "little") for bit in range(8 * size)]
    for data in flipped + [VERSION_1_ENTRY[:end] for end in range(size)]:
        with pytest.raises(UnreadableEntryError):
            Entry.from_bytes(data, KEY)


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [(b"L\x01", b"L\x02", "format version 2"), (b'{"name"', b'["name"', "malformed"), (b"log", b"gol", "malformed")],
)
def test_a_right_checksum_does_not_excuse_the_contents(old, new, fault):
    header, body = VERSION_1_ENTRY[:48].replace(old, new), VERSION_1_ENTRY[80:].replace(old, new)
    with pytest.raises(UnreadableEntryError, match=fault):
        Entry.from_bytes(header + hashlib.sha256(header + body).digest() + body, KEY)
