import pytest

pytest.register_assert_rewrite("tests.core.model_run", "tests.core.plain_model")
