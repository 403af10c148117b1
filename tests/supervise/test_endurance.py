"""Many faults in a row, and an engine that is only busy."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.supervise.harness import llama_profile
from tests.supervise.soak import soak
from tests.support import needs_module

pytestmark = pytest.mark.slow

EAGER = {"interval": 0.1, "timeout": 0.3, "failures": 3, "stall_timeout": 1}


def test_a_short_soak(tmp_path):
    for outcome in soak(10, 0, tmp_path):
        assert outcome.holds, outcome


def long_prompt(number):
    return f"Story {number}. " + "The miller walked to the river, and counted the boats. " * 12


@pytest.mark.parametrize("backend", ["llamacpp", "llamacpp-python"])
def test_probes_disturb_nobody_under_saturating_prompts(start, smollm2_gguf, backend):
    keys = llama_profile(smollm2_gguf) | {"backend": backend}
    if backend == "llamacpp-python":
        needs_module("llama_cpp")
        keys["backends"] = {backend: {"args": ["--n_threads", "1", "--n_threads_batch", "1"]}}
    up = start(keys, health=EAGER)
    up.ready()

    def finish_reasons(number):
        with up.stream("/v1/completions", prompt=long_prompt(number), max_tokens=8, temperature=0) as lines:
            events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        return {choice["finish_reason"] for event in events for choice in event["choices"]} - {None}

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(finish_reasons, range(3))) == [{"length"}] * 3

    up.complete(long_prompt(9))
    time.sleep(1.5 * EAGER["stall_timeout"])
    again = up.complete(long_prompt(9))
    if backend == "llamacpp":
        assert again["timings"]["prompt_n"] == 1
    else:
        up.until(lambda _: "full prompt already cached" in up.log)
    up.ready(restarts=0)
