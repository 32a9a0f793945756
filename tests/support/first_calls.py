"""A program that imports the library, changes settings and forks. It prints each family that works in the child.

On a GPU, the child makes its first-ever call of each family inside graph capture.
"""

import multiprocessing
import sys

import torch

import deep_gemm
from tests.support.cases import FAMILIES
from tests.support.gpu import captured


def child(device):
    for family, build in FAMILIES.items():
        case = build(device)
        case.reset()
        if device == "cuda":
            captured(case.launch).replay()
            case.check()
        case.run()
        print(family, flush=True)


if __name__ == "__main__":
    deep_gemm.set_pdl(True)
    deep_gemm.set_num_sms(64)
    assert not torch.cuda.is_initialized()
    process = multiprocessing.get_context("fork").Process(target=child, args=sys.argv[1:], daemon=True)
    process.start()
    process.join(timeout=240)
    sys.exit(0 if process.exitcode == 0 else f"the child's exit code is {process.exitcode}")
