import pytest

from tests.helpers.hub_files import MODEL, REPO


@pytest.fixture
def server(stand_in):
    """The stand-in Hub, with one small model on it."""
    stand_in.commit = stand_in.publish(REPO, MODEL)
    return stand_in
