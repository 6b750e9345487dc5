"""Tests for a GPU. They use unittest, since `make test-gpu` must run where nothing can be installed.

Without a GPU the same bodies run on the CPU, which shows that they work but nothing about a GPU.
"""
