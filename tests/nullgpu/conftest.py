"""These tests run only under `tests/nullgpu/run`, as `make test-nullgpu` does."""

import ctypes

import pytest

if not hasattr(ctypes.CDLL(None), "nullgpu_note"):
    collect_ignore_glob = ["test_*.py"]

pytest.register_assert_rewrite("gpu_jobs")
