"""Inject random faults under `kvserve up`, and count recoveries, orphans and growth.

python -m tests.supervise.soak [--faults 200] [--seed 0]
"""

import argparse
import os
import random
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field

from tests.supervise.harness import lives, llama_profile, running, standin_profile, wait_for, write_profile
from tests.tiny_models import tiny_model

ALLOWED_GROWTH_BYTES = 2 * 2**20
"""For the default number of faults. The rise is mostly freed heap that glibc keeps, so it levels off, and
neither MALLOC_ARENA_MAX=1 nor malloc_trim removes it. A leak of one output buffer a restart is far more."""
_ANY_ENGINE = {
    "kill engine": lambda up: up.engine.kill(),
    "terminate engine": lambda up: up.engine.terminate(),
    "freeze engine": lambda up: up.engine.suspend(),
    "kill keeper": lambda up: up.engine.parent().kill(),
}
_WITH_A_WORKER = {
    "kill worker": lambda up: up.worker.kill(),
    "freeze worker": lambda up: up.worker.suspend(),
    "hang worker": lambda up: up.post("/fault/hang"),
    "exit 0": lambda up: up.post("/fault/exit"),
}


@dataclass
class Outcome:
    engine: str
    faults: Counter = field(default_factory=Counter)
    recoveries: int = 0
    orphans: int = 0
    rss: list[int] = field(default_factory=list)
    files: list[int] = field(default_factory=list)

    @property
    def holds(self):
        is_flat = max(self.rss) - self.rss[0] <= ALLOWED_GROWTH_BYTES and self.files[-1] <= self.files[0]
        return self.recoveries == self.faults.total() and not self.orphans and is_flat

    def __str__(self):
        late_rise = self.rss[-1] - self.rss[len(self.rss) * 4 // 5]
        return (
            f"{self.engine}: {self.faults.total()} faults, {self.recoveries} recoveries, "
            f"{self.orphans} orphans; RSS {self.rss[0] / 2**20:.1f} -> {self.rss[-1] / 2**20:.1f} MiB, "
            f"{late_rise / 2**20:+.1f} in the last fifth; "
            f"open files {self.files[0]} -> {self.files[-1]}\n  {dict(self.faults)}"
        )


def soak(faults, seed, folder):
    """Half the faults hit the real llama-server, and half the stand-in for vLLM."""
    chance = random.Random(seed)
    llama = llama_profile(tiny_model("dense", folder))
    return [
        _soak_one(llama, _ANY_ENGINE, faults // 2, chance, folder),
        _soak_one(
            standin_profile(setsid=True), _ANY_ENGINE | _WITH_A_WORKER, faults - faults // 2, chance, folder
        ),
    ]


def _soak_one(keys, kinds, count, chance, folder):
    outcome = Outcome(keys["backend"])
    limits = {"health": {"timeout": 1, "failures": 2, "stall_timeout": 1.5}, "restart": {"window": 0.01}}
    with running(write_profile(folder, keys, **limits)) as up:
        up.ready()
        for number in range(1, count + 1):
            time.sleep(chance.uniform(0, 0.2))
            kind, before = chance.choice(list(kinds)), up.survivors()
            outcome.faults[kind] += 1
            kinds[kind](up)
            up.ready(restarts=number)
            outcome.recoveries += up.complete()["usage"]["completion_tokens"] == 1
            outcome.orphans += sum(map(lives, before))
            outcome.rss.append(up.process.memory_info().rss)
            outcome.files.append(_files_between_probes(up.process))
        up.process.terminate()
        wait_for(lambda: up.process.poll() is not None)
        outcome.orphans += len(up.survivors())
    return outcome


def _files_between_probes(process):
    return min(time.sleep(0.02) or process.num_fds() for _ in range(15))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(KVSERVE_STATE_DIR=folder, KVSERVE_CACHE_DIR=folder, HF_HUB_OFFLINE="1")
        outcomes = soak(max(2, arguments.faults), arguments.seed, folder)
    print(*outcomes, sep="\n")
    sys.exit(not all(outcome.holds for outcome in outcomes))


if __name__ == "__main__":
    main()
