import pytest

from tests.fleet.hosts import Fleet
from tests.fleet.servers import Seaweed


@pytest.fixture(scope="module")
def seaweed(tmp_path_factory):
    server = Seaweed(tmp_path_factory.mktemp("seaweed"))
    server.start()
    yield server
    server.stop()


@pytest.fixture
def fleet(tmp_path):
    fleet = Fleet(tmp_path)
    yield fleet
    fleet.close()


@pytest.fixture
def bucket(fleet, seaweed, tmp_path):
    """The fleet's remote: a prefix of its own in the module's SeaweedFS."""
    url = f"s3://engines/{tmp_path.name}"
    fleet.tables = (
        f'[remote]\nurl = "{url}"\nendpoint = "{seaweed.ready().endpoint}"\n{fleet.key.signs}'
    )
    return seaweed.store(tmp_path.name)


@pytest.fixture
def shared(fleet, tmp_path):
    """The fleet's remote: a folder."""
    (folder := tmp_path / "shared").mkdir()
    fleet.tables = f'[remote]\nurl = "file://{folder}"\n{fleet.key.signs}'
    return folder
