from tests.support.remedies import operator  # noqa: F401
