"""A default profile reuses as much of the cache as a llama-server that is started by hand."""

import pytest

from tests.engines.conversation import assert_no_less_reuse, bare_server, reused_tokens
from tests.supervise.harness import running, write_profile
from tests.support import free_port, program
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.slow
ONE_THREAD = ["--threads", "1"]


def through_up(model, folder, **sections):
    keys = {"backend": "llamacpp", "model": str(model), "backends": {"llamacpp": {"args": ONE_THREAD}}}
    with running(write_profile(folder, keys | {"health": {"interval": 0.1}}, **sections)) as up:
        record = up.ready()
        counts = reused_tokens(record.url, record.model)
        assert up.ready().engine_pid == record.engine_pid
        assert up.stop() == 0
    return counts


def by_hand(model, *args):
    with bare_server([program("llama-server"), "--model", model, *ONE_THREAD, *args], free_port()) as url:
        return reused_tokens(url, model.stem)


@pytest.mark.parametrize("kind", ["dense", "swa", "hybrid"])
def test_up_reuses_as_much_as_the_bare_server(kind, tmp_path):
    model = tiny_model(kind, tmp_path)
    bare, one_slot = by_hand(model), by_hand(model, "-np", "1")
    ours = through_up(model, tmp_path)
    assert_no_less_reuse(ours, bare)
    assert_no_less_reuse(ours, one_slot)


def test_an_offload_of_0_loses_the_conversation_to_each_side_request(tmp_path):
    model = tiny_model("dense", tmp_path)
    assert sum(through_up(model, tmp_path, kv_cache={"offload": 0})) < sum(by_hand(model)) / 10
