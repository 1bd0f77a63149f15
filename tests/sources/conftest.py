import pytest

from tests.sources.hub import URL, Hub
from trtd.config.sources import Source
from trtd.models.copies import Copy
from trtd.sources.child import poll
from trtd.sources.messages import Request


@pytest.fixture
def hub():
    hub = Hub()
    yield hub
    hub.close()


@pytest.fixture
def copy(site):
    return Copy(site.state / "downloads/acme")


@pytest.fixture
def fetch(hub, copy):
    def fetch(url=URL, **keys):
        source = Source("acme", url, **{"endpoint": hub.endpoint, **keys})
        return poll(Request(source, str(copy.folder)), lambda working: None)

    return fetch
