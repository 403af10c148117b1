"""vLLM and SGLang on the CPU reuse as much of the cache through `up` as when they are started by hand."""

import pytest

from kvserve.profile.loading import load_profile
from tests.engines.conversation import USUAL_LENGTH, assert_no_less_reuse, bare_server, reused_tokens
from tests.engines.cpu import cpu_changes
from tests.engines.test_real_engines import typed
from tests.supervise.harness import running, write_profile
from tests.support import free_port

pytestmark = [pytest.mark.engines, pytest.mark.timeout(3600)]
START_SECONDS = 1200
REPLY_SECONDS = 600
# Prompts are slow on a CPU, and SGLang reuses single tokens.
LENGTH = {"vllm": USUAL_LENGTH, "sglang": 90}
# Without a size, either engine takes most of the RAM. SmolLM2 keeps 23,040 bytes for a token.
CACHE_TOKENS = 16384
CACHE_BYTES = CACHE_TOKENS * 23040
BARE_ARGS = {
    "vllm": ["--kv-cache-memory-bytes", CACHE_BYTES, "--enable-prompt-tokens-details"],
    "sglang": [
        *("--max-total-tokens", CACHE_TOKENS, "--enable-cache-report"),
        *("--device", "cpu", "--attention-backend", "torch_native"),
    ],
}


def by_hand(backend, model, folder):
    options = load_profile({"model": str(model)}, cpu_changes(backend, folder)).options(backend)
    argv = [*options.command, "serve", model, *options.args, *BARE_ARGS[backend]]
    # Else SGLang opens a port on every address.
    private = {
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/store",
    }
    with bare_server(argv, free_port(), options.env | private, START_SECONDS) as url:
        return reused_tokens(url, str(model), LENGTH[backend], REPLY_SECONDS)


def through_up(backend, model, folder):
    keys = {"model": str(model), "gpus": "none", "kv_cache": {"size": CACHE_BYTES}, "health": {}}
    changes = [f"--set={key}={typed(value)}" for key, value in cpu_changes(backend, folder).items()]
    with running(write_profile(folder, keys), *changes) as up:
        record = up.ready(seconds=START_SECONDS)
        counts = reused_tokens(record.url, record.model, LENGTH[backend], REPLY_SECONDS)
        assert up.ready().engine_pid == record.engine_pid
        assert up.stop() == 0
    return counts


@pytest.mark.parametrize("backend", ["vllm", "sglang"])
def test_up_reuses_as_much_as_the_bare_engine(backend, smollm2, tmp_path):
    assert_no_less_reuse(through_up(backend, smollm2, tmp_path), by_hand(backend, smollm2, tmp_path))
