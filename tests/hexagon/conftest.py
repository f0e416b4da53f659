import pytest

from tests.support import require_tools


@pytest.fixture(scope="session", autouse=True)
def _hexagon_tools():
    require_tools("hexagon")
