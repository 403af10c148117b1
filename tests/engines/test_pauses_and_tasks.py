"""Real vLLM and SGLang on the CPU, where they rest or do something other than chat."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.engines.cpu import cpu_changes
from tests.supervise.harness import running, write_profile
from tests.support import ROOT, hub_model

pytestmark = [pytest.mark.engines, pytest.mark.timeout(3600)]
START_SECONDS = 1200
STALL_SECONDS = 8
ADMIN_KEY = "k3y-of-this-test"
OFFERS_PAUSE = {"VLLM_SERVER_DEV_MODE": "1", "SGLANG_ADMIN_API_KEY": ADMIN_KEY}
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def serving(backend, folder, *args, env=None, profile=ROOT / "profiles/quickstart.yaml"):
    own = cpu_changes(backend, folder)
    own[f"backends.{backend}.args"] += args
    own[f"backends.{backend}.env"] |= env or {}
    own |= {"health": {"interval": 1, "stall_timeout": STALL_SECONDS}}
    options = [word for key, value in own.items() for word in ("--set", f"{key}={json.dumps(value)}")]
    return running(profile, *options)


@pytest.mark.parametrize(
    ("backend", "args", "pause", "resume"),
    [
        ("vllm", ["--disable-log-stats"], "/pause?mode=keep", "/resume"),
        ("sglang", [], "/pause_generation", "/continue_generation"),
    ],
)
def test_a_paused_engine_is_left_alone(backend, args, pause, resume, smollm2, tmp_path):
    with serving(backend, tmp_path, *args, env=OFFERS_PAUSE) as up:
        up.ready(seconds=START_SECONDS)
        assert up.post(pause, key=ADMIN_KEY).status_code == 200
        with ThreadPoolExecutor() as pool:
            held = pool.submit(up.complete, seconds=600)
            # Past the 20 s after which SGLang's own check fails.
            time.sleep(24 + 2 * STALL_SECONDS)
            was_held = not held.done()
            assert up.post(resume, key=ADMIN_KEY).status_code == 200
        assert was_held
        assert held.result()["usage"]["completion_tokens"] == 1
        assert up.ready(restarts=0)
        assert ("/is_paused" if backend == "vllm" else "/ready") in up.log
        if backend == "vllm":
            assert "http_requests_total" in httpx.get(f"{up.record.url}/metrics", trust_env=False).text
        assert up.stop() == 0


def test_a_reranker_gets_ready(tmp_path):
    keys = {"model": str(hub_model(RERANKER)), "context": 512, "gpus": "none"}
    profile = write_profile(tmp_path, keys, kv_cache={"size": "1GiB"})
    with serving("vllm", tmp_path, profile=profile) as up:
        record = up.ready(seconds=START_SECONDS)
        documents = ["Cats sleep a lot.", "Paris is the capital of France."]
        reply = up.post("/v1/rerank", model=record.model, query="France's capital?", documents=documents)
        assert reply.json()["results"][0]["index"] == 1
        up.until(lambda _: up.log.count('POST /pooling HTTP/1.1" 200') >= 2)
        assert up.ready(restarts=0)
        assert up.stop() == 0
