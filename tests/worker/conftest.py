import pytest

from tests.tasks.conftest import one_torch_thread  # noqa: F401

pytest.register_assert_rewrite("tests.worker.stopping")
