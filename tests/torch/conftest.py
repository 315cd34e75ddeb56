"""These tests need PyTorch, and use it on one thread."""

import pytest

pytest.importorskip("torch").set_num_threads(1)
