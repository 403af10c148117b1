"""Probes crash nothing, evict nothing, and leave alone an engine that rests or has another task."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvserve.backends.contract.monitor import Reply, new_monitor
from tests.supervise.harness import llama_profile, standin_profile
from tests.support import codes, planned
from tests.tiny_models import tiny_model

EAGER = {"interval": 0.05, "stall_timeout": 0.6}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dense", "swa", "hybrid"])
@pytest.mark.parametrize("cache", [{}, {"offload": 0}], ids=["default", "no-host-cache"])
def test_llama_server_stays_up_and_keeps_a_prefix(start, tmp_path, kind, cache):
    up = start(llama_profile(tiny_model(kind, tmp_path)) | {"kv_cache": cache}, health=EAGER)
    assert all(row["ok"] for row in up.ready().verified)
    history = list(range(300, 500))
    up.complete(history)
    time.sleep(2 * EAGER["stall_timeout"])
    assert up.complete([*history, 7, 8, 9])["timings"]["prompt_n"] == 3
    up.ready(restarts=0)
    assert up.stop() == 0


@pytest.mark.slow
@pytest.mark.parametrize("args", [["--reranking"], ["--embeddings", "--pooling", "none"]])
def test_llama_server_with_another_task_gets_ready(start, tiny, args):
    up = start(llama_profile(tiny, *args))
    up.ready()
    assert up.stop() == 0


@pytest.mark.slow
@pytest.mark.parametrize("routes", [["/pooling"], ["/v1/audio/transcriptions"]])
def test_vllm_with_another_task_gets_ready(start, routes):
    up = start(standin_profile(routes=routes), health=EAGER)
    up.ready()
    if "/pooling" in routes:
        up.until(lambda _: up.log.count("pooled:") >= 2)
        up.post("/fault/hang")
        assert "no progress" in up.ready(restarts=1).last_failure


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "script", "pause", "resume"),
    [
        ("vllm", {}, "/pause", "/resume"),
        ("vllm", {"no_stats": True}, "/pause", "/resume"),
        ("sglang", {}, "/pause_generation", "/continue_generation"),
    ],
)
def test_a_paused_engine_is_not_hung(start, engine, script, pause, resume):
    up = start(standin_profile(engine, **script), health={"stall_timeout": 1})
    up.ready()
    up.post(pause)
    with ThreadPoolExecutor() as pool:
        held = pool.submit(up.complete)
        time.sleep(3)
        up.post(resume)
    assert held.result()
    up.ready(restarts=0)


@pytest.mark.slow
def test_a_pause_of_everything_does_not_use_up_the_startup_timeout(start):
    up = start(standin_profile(load_seconds=1), health={"startup_timeout": 5})
    up.until(lambda _: "server_args" in up.log)
    for process in (up.process, up.engine):
        process.suspend()
    time.sleep(5.5)
    for process in (up.process, up.engine):
        process.resume()
    up.ready()


class Server:
    """Answers from `replies`, and notes what it was asked."""

    def __init__(self, **replies):
        self.replies, self.asked = replies, []

    def __call__(self, path, body=None):
        self.asked.append(path)
        return self.replies.get(path.rpartition("/")[2], Reply(404))


@pytest.mark.parametrize(
    ("backend", "line", "clients_wait"),
    [
        ("llamacpp", "", False),
        ("llamacpp-python", "", True),
        ("llamacpp-python", 'INFO:     127.0.0.1:1 - "POST /v1/completions HTTP/1.1" 200 OK', False),
    ],
)
def test_a_client_that_came_first_keeps_its_slot(backend, line, clients_wait):
    monitor, server = new_monitor(backend), Server(slots=Reply(200, '[{"id": 0, "id_task": 0}]'))
    monitor.read(line)
    monitor.keep_clear_of_clients(server, clients_wait)
    assert monitor.try_out(server, "model") is None
    assert monitor.observe(server, "model").prefix_caching is None
    assert "/v1/completions" not in server.asked


def test_half_of_a_vllm_pair_is_sent_no_request():
    monitor, server = new_monitor("vllm", ["--kv-transfer-config", '{"kv_role":"kv_consumer"}']), Server()
    assert monitor.try_out(server, "model") is None
    assert not monitor.may_probe(lambda: True)
    assert server.asked == []


def test_sglang_is_tried_out_by_its_own_check():
    decode = Server(completions=Reply(400), health_generate=Reply(200))
    assert new_monitor("sglang").try_out(decode, "model") is None
    assert new_monitor("sglang").try_out(Server(health_generate=Reply(503)), "model") == Reply(503)


@pytest.mark.parametrize("status", [None, 200, 401, 500])
def test_a_broken_model_is_not_taken_for_one_with_another_task(status):
    assert new_monitor("vllm").try_out(Server(completions=Reply(status)), "model") == Reply(status)


def test_sglang_computes_a_token_only_for_waiting_clients_and_until_that_works():
    monitor, server = new_monitor("sglang"), Server(ready=Reply(200), server_info=Reply(200))
    monitor.probe(server, "model", clients_wait=False)
    assert server.asked == ["/server_info"]
    server.replies["health_generate"] = Reply(503)
    assert monitor.probe(server, "model", clients_wait=True).status == 503
    server.replies["ready"] = Reply(503)
    assert monitor.probe(server, "model", clients_wait=True).status == 503


def test_vllm_is_asked_once_for_a_route_that_it_lacks():
    monitor, server = new_monitor("vllm"), Server(is_sleeping=Reply(200, '{"is_sleeping": true}'))
    assert monitor.is_paused(server)
    assert monitor.is_paused(server)
    assert server.asked == ["/is_paused", "/is_sleeping", "/is_sleeping"]


def test_without_its_statistics_vllm_shows_progress_in_answered_requests():
    def progress(posts, gets):
        line = 'http_requests_total{{handler="/v1/x",method="{}",status="2xx"}} {}\n'
        return new_monitor("vllm").counters(line.format("POST", posts) + line.format("GET", gets)).progress

    assert "vllm-stats-off" in codes(planned("vllm", {"backends.vllm.args": ["--disable-log-stats"]}))
    assert "vllm-stats-off" not in codes(planned("vllm"))
    assert progress(1, 1) == progress(1, 2) != progress(2, 2)
