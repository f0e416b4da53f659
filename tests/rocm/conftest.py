import pytest

from tests.support import require_tools


@pytest.fixture(scope="session", autouse=True)
def _rocm_tools():
    require_tools("rocm")
