from contextlib import ExitStack

import pytest

from tests.supervise.harness import running, write_profile


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.tiny_models import tiny_model

    return tiny_model("dense", tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def start(tmp_path):
    """start(keys, *options, health={...}) runs `kvserve up` on a profile with these keys."""
    with ExitStack() as stack:

        def started(keys, *options, name="test", launch=None, **sections):
            profile = write_profile(tmp_path, keys, name, **sections)
            return stack.enter_context(running(profile, *options, **(launch or {})))

        yield started
