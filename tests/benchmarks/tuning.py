"""`tune` on Mooncake's conversation trace, beside two other simulators. Each is a whole process."""

import gzip
import json
import sys

from tests.benchmarks import measuring as m
from tests.support import LLAMA_8B, environment, reference

# Five sizes for Llama 3.1 8B, and then one cache of 2**20 tokens under 48 clients.
FIVE_SIZES = ("run", "--model=llama-3.1-8b", "--block-size=512", "--budgets-gib=16,64,256,1024,4096")
OUR_CURVE = """
import sys
from kvserve.tune.curve import LruCurve
from kvserve.tune.reading import read_trace
curve = LruCurve(read_trace(sys.argv[1]).requests)
assert 0.37 < [curve.at(round(2 ** (step / 8))) for step in range(256)][-1] < 0.38
"""
OUR_SIMULATION = """
import sys
from kvserve.tune.policies.vllm import VllmCache
from kvserve.tune.reading import read_trace
cache = VllmCache(tokens=2**20, context=2**17, block=64, batch_tokens=8192, batch_requests=1024)
requests = read_trace(sys.argv[1]).requests
assert 0.05 < cache.simulate(requests, 48).hit_rate(requests) < 0.056
"""
DYNAMO = """
import sys
from dynamo._core import run_mocker_trace_replay
engine = {"block_size": 64, "num_gpu_blocks": 2**14, "max_num_batched_tokens": 8192, "max_num_seqs": 1024}
run = run_mocker_trace_replay([sys.argv[1]], {"engine": engine}, replay_concurrency=48, trace_block_size=512)
assert 0.05 < run.summary["first_admission_prefix_cache_reused_ratio"] < 0.056
"""


def _trace(folder, times):
    """Each copy comes after the last, and has hashes of its own."""
    packed = reference("traffic/traces/mooncake-conversation.jsonl.gz").read_bytes()
    rows, path = list(map(json.loads, gzip.decompress(packed).splitlines())), folder / f"{times}.jsonl"
    with path.open("w") as file:
        for copy, row in ((copy, row) for copy in range(times) for row in rows):
            hashes = [each + copy * 10**6 for each in row["hash_ids"]]
            print(
                json.dumps(row | {"timestamp": row["timestamp"] + copy * 10**7, "hash_ids": hashes}),
                file=file,
            )
    return path


def tuning(folder):
    trace, peers = _trace(folder, 1), environment("simulators") / "bin"
    commands = [
        [sys.executable, "-c", OUR_CURVE, trace],
        [peers / "kvcache-simulator", *FIVE_SIZES, "--policies=lru", "--no-progress", "--trace", trace],
        [sys.executable, "-c", OUR_SIMULATION, trace],
        [peers / "python", "-c", DYNAMO, trace],
    ]
    curve, five_sizes, simulation, dynamo = m.side_by_side(commands, 3)
    for name, peer, ours, theirs, most in (
        ("The hit rate of 12,031 requests at every size", "kvcache-simulator at five", curve, five_sizes, 1),
        ("One simulation of them on vLLM", "Dynamo's replay", simulation, dynamo, 2),
    ):
        result = f"{ours.cpu:.2f} CPU s: {ours.cpu / theirs.cpu:.2f}x its {theirs.cpu:.2f}"
        yield name, f"{most}x {peer}", result, ours.cpu <= most * theirs.cpu
    profile = folder / "8b.yaml"
    profile.write_text(json.dumps({"model": {"hf": "org/model", "shape": LLAMA_8B}, "context": "128k"}))
    command = [m.KVSERVE, "tune", profile, "--backend=vllm", "--gpu=h100", "--trace"]
    small, large = (m.cost([*command, each]) for each in (trace, _trace(folder, 10)))
    yield (
        "`tune` with all its candidates, 12,031 to 120,310 requests",
        "time at most 10x, 1 GiB",
        f"{small.cpu:.1f} to {large.cpu:.1f} CPU s; {small.mib:.0f} to {large.mib:.0f} MiB",
        large.cpu <= 10 * small.cpu and large.mib < 1024,
    )
