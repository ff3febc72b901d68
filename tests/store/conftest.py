import pytest

pytest.register_assert_rewrite("tests.store.model_run", "tests.store.plain_model")
