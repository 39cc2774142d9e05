import pytest

from tests.servers import ollama_server


@pytest.fixture(scope="session")
def ollama(tmp_path_factory):
    with ollama_server(tmp_path_factory.mktemp("ollama")) as server:
        yield server
