"""These tests need PyTorch and transformers, and use one thread."""

import pytest

pytest.importorskip("torch").set_num_threads(1)
pytest.importorskip("transformers")
