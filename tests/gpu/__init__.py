"""Tests for a GPU. They use unittest, since `make test-gpu` must run where nothing can be installed.

Without a GPU the same bodies run on `stand_in`, which applies CUDA's rules to tensors on the CPU.
"""
