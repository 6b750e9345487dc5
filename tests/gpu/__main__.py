"""`make test-gpu`: runs these tests, and fails if there is no GPU for them."""

import sys
import unittest

import torch

if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU. `make test` runs these tests on a stand-in for one.")
    print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}")
    modules = [f"tests.gpu.test_{name}" for name in ("kernels", "meter", "budgets", "collectives")]
    unittest.main(None, argv=["make test-gpu", "--verbose", *(sys.argv[1:] or modules)])
