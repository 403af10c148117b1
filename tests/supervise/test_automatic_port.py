"""`server.port: auto`, on the real llama-server."""

import json
import socket

import httpx
import pytest

import kvserve as package
from kvserve.core.errors import EngineFailed
from kvserve.supervise.ports import hold_free_port
from tests.supervise.harness import llama_profile, write_profile
from tests.support import kvserve

AUTO = {"port": "auto"}


def number(hold):
    return hold.getsockname()[1]


def test_a_port_that_is_held_or_in_use_is_passed_over():
    with hold_free_port("127.0.0.1", "one") as first, hold_free_port("127.0.0.1", "one") as second:
        usual = number(first)
        assert number(second) != usual
    with socket.create_server(("127.0.0.1", usual)), hold_free_port("127.0.0.1", "one") as later:
        assert number(later) != usual
    with hold_free_port("127.0.0.1", "one") as again:
        assert number(again) == usual


def test_an_address_of_another_machine_is_refused():
    with pytest.raises(EngineFailed, match=r"Check server\.host"):
        hold_free_port("192.0.2.1", "one")


def test_two_servers_get_a_port_each_and_keep_it(start, tiny):
    one, two = (start(llama_profile(tiny), name=name, server=AUTO) for name in ("one", "two"))
    urls = [one.ready().url, two.ready().url]
    assert urls[0] != urls[1]
    one.engine.kill()
    assert one.ready(restarts=1).url == urls[0]
    for command in ("status", "health"):
        assert json.loads(kvserve(command, "one", "--json").stdout)["url"] == urls[0]
    assert [httpx.get(f"{url}/health", trust_env=False).status_code for url in urls] == [200, 200]


@pytest.mark.slow
def test_a_detached_server_holds_its_port_until_it_is_stopped(tiny, tmp_path):
    profile = write_profile(tmp_path, llama_profile(tiny), server=AUTO)
    try:
        port = httpx.URL(json.loads(kvserve("up", profile, "-d", "--json", timeout=100).stdout)["url"]).port
        with socket.socket(type=socket.SOCK_DGRAM) as rival, pytest.raises(OSError, match="in use"):
            rival.bind(("127.0.0.1", port))
    finally:
        kvserve("down", "test")


@pytest.mark.slow
def test_serve_tells_the_port(tiny, tmp_path):
    with package.serve(write_profile(tmp_path, llama_profile(tiny), server=AUTO)) as server:
        assert httpx.get(f"{server.url}/health", trust_env=False).status_code == 200
        assert repr(server) == f"<Server test at {server.url}: ready>"
        assert server.url.rpartition(":")[2] in server.plan.launch.argv
