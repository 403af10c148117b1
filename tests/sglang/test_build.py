from dataclasses import replace

import pytest

from kvserve.backends import get_backend
from kvserve.core import pythons
from kvserve.planning.planner import make_plan
from tests.support import codes, planned


@pytest.mark.parametrize(
    ("version", "cuda", "hip", "accelerator"),
    [
        ("2.13.0+cpu", None, None, "cpu"),
        ("2.9.1+rocm7.0", None, "7.0.51831", "rocm"),
        ("2.13.0+cu130", "13.0", None, "cuda"),
        ("2.13.0", None, None, None),
    ],
)
def test_its_torch_tells_what_hardware_it_can_use(tmp_path, monkeypatch, version, cuda, hip, accelerator):
    (tmp_path / "sglang-1.0.1.dist-info").mkdir()
    (tmp_path / "torch").mkdir()
    lines = f"__version__ = {version!r}\ncuda: Optional[str] = {cuda!r}\nhip: Optional[str] = {hip!r}\n"
    (tmp_path / "torch/version.py").write_text(lines)
    monkeypatch.setattr(pythons, "folders_of", lambda _: [tmp_path / "absent", tmp_path])
    backend, assumed = get_backend("sglang"), planned("sglang", gpu="h100")
    engine = backend.find(assumed.decision.options)
    assert engine.accelerator == accelerator
    plan = make_plan(assumed.profile, backend, replace(assumed.facts, engine=engine))
    assert ("wrong-build" in codes(plan)) == (accelerator in ("cpu", "rocm"))
