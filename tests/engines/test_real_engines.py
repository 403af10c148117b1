"""The quickstart profile on real vLLM and SGLang, on the CPU. Each engine gets ready twice."""

import json
import time

import psutil
import pytest

from tests.engines.cpu import cpu_changes
from tests.supervise.harness import lives, running, wait_for
from tests.support import ROOT

pytestmark = [pytest.mark.engines, pytest.mark.timeout(3600)]
START_SECONDS = 1200
KEY = "k3y-of-this-test"
COMPUTING_PROCESS = {"vllm": "VLLM::EngineCor", "sglang": "sglang::schedul"}


def computing_process(up, backend):
    children = up.engine.children(recursive=True)
    return next(child for child in children if child.name().startswith(COMPUTING_PROCESS[backend]))


def ask(up, **more):
    question = {"role": "user", "content": "What is the capital of France?"}
    request = {"model": "smollm2", "messages": [question], "max_tokens": 10, "temperature": 0} | more
    return up.post("/v1/chat/completions", seconds=300, key=KEY, **request)


@pytest.mark.parametrize("backend", ["vllm", "sglang"])
def test_serves_and_survives_a_kill_and_a_freeze_and_stops(backend, smollm2, tmp_path):
    changes = cpu_changes(backend, tmp_path) | {
        "server.api_key_env": "TEST_KEY",
        "health": {"interval": 1, "stall_timeout": 16, "stop_timeout": 10},
    }
    options = [word for key, value in changes.items() for word in ("--set", f"{key}={typed(value)}")]
    with running(ROOT / "profiles/quickstart.yaml", *options, env={"TEST_KEY": KEY}) as up:
        record = up.ready(seconds=START_SECONDS)
        verdicts = {row["setting"]: row["ok"] for row in record.verified}
        assert False not in verdicts.values()
        assert all(verdicts[each] for each in ("k", "v", "context", "block_size", "prefix_caching"))
        assert "Paris" in ask(up).json()["choices"][0]["message"]["content"]
        up.until(lambda record: record.metrics["requests_total"] == 1)
        assert up.post("/v1/completions", model="smollm2", prompt="A").status_code == 401

        # Idle for longer than the stall timeout, so that the one-token probe has had its turn.
        time.sleep(26)
        assert up.ready().metrics["requests_total"] == 1

        first = list(up.seen)
        computing_process(up, backend).kill()
        up.ready(restarts=1, seconds=START_SECONDS)
        assert not any(map(lives, first))

        assert "Paris" in ask(up).json()["choices"][0]["message"]["content"]
        assert_listens_on_loopback_alone(up)

        # The hardest stop: a client in mid-stream, and a frozen worker.
        second = up.survivors()
        with up.stream("/v1/completions", key=KEY, prompt="1, 2,", max_tokens=2000, ignore_eos=True) as lines:
            next(lines)
            computing_process(up, backend).suspend()
            assert "frozen" in up.until(lambda record: record.restarts == 2).last_failure
            wait_for(lambda: not any(map(lives, second)))

        up.until(lambda record: record.detail == "starting the engine")
        assert up.stop() == 0
        assert up.record.state == "stopped"
        assert KEY not in up.log + up.output
        print(up.output)


def typed(value):
    return value if isinstance(value, str) else json.dumps(value)


def assert_listens_on_loopback_alone(up):
    sockets = [each for process in up.survivors() for each in process.net_connections("tcp")]
    addresses = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
