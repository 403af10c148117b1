"""The server that a comparison measures."""

import pytest

from kvserve.compare.hosting import fresh_server
from kvserve.planning.api import plan
from kvserve.profile.loading import load_profile
from tests.supervise.harness import llama_profile
from tests.support import flag_value
from tests.tiny_models import tiny_model


@pytest.mark.slow
@pytest.mark.parametrize(("changes", "mib"), [({}, "0"), ({"kv_cache.offload": "64MiB"}, "64")])
def test_measured_prompts_are_kept_in_ram_only_if_the_profile_asks(changes, mib, tmp_path):
    profile = load_profile(llama_profile(tiny_model("dense", tmp_path)), changes)
    with fresh_server(plan(profile), {}, tmp_path / "engine.log", lambda step: None) as host:
        assert flag_value(host.server.plan, "--cache-ram") == mib
