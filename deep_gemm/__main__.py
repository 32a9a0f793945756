"""`python -m deep_gemm COMMAND`."""

import sys

from deep_gemm.cli import main

if __name__ == "__main__":
    sys.exit(main())
