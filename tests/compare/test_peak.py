from types import SimpleNamespace

import psutil
import pytest

from kvserve.compare.peak import BUSY, watching_cpu
from tests.compare.made_up import variant


@pytest.mark.parametrize(("busy", "own", "notes"), [(95, 90, []), (10, 0, []), (95, 45, [BUSY])])
def test_timings_beside_other_work_get_a_note(monkeypatch, busy, own, notes):
    def used(busy, idle, own):
        monkeypatch.setattr(psutil, "cpu_times", lambda: SimpleNamespace(user=busy, system=0, idle=idle))
        monkeypatch.setattr(psutil.Process, "cpu_times", lambda _: (own, 0))

    outcome = variant("f16")
    used(1000, 0, 0)
    with watching_cpu(None, outcome):
        used(1000 + busy, 100 - busy, own)
    assert outcome.notes == notes
