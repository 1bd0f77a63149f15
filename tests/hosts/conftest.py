import pytest

from tests.standins.host import Host, compile_driver
from tests.standins.interpreter import Interpreter


@pytest.fixture(scope="session")
def driver_libraries(tmp_path_factory):
    return compile_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def host(site, tmp_path, driver_libraries):
    """The site's machine. It begins with one idle A100."""
    host = Host(tmp_path / "host", driver_libraries)
    site.env = {name: value for name, value in site.env.items() if "CUDA_" not in name} | host.env
    return host


@pytest.fixture
def classic(site, host, tmp_path):
    """The default target's interpreter, with the stand-in for TensorRT 10 and without PyCUDA."""
    interpreter = Interpreter(tmp_path / "env")
    site.configure(interpreter.target())
    return interpreter
