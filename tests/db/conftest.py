import pytest


@pytest.fixture(params=["sqlite", "postgresql"])
def settings(request, settings):
    if request.param == "sqlite":
        return settings
    url = request.getfixturevalue("postgres").new_database()
    return settings.model_copy(update={"database_url": url})
