import pytest

from tests.hardware.driver import driver, nvml_library  # noqa: F401
from tests.installs.mirror import Mirror
from tests.support import needs_module


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Every source leads to it, and nothing is cached."""
    needs_module("rattler")
    needs_module("uv")
    monkeypatch.setenv("KVSERVE_CACHE_DIR", str(tmp_path / "cache"))
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy", "uv_cache_dir", "uv_index_url"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    with Mirror() as served:
        for name, value in served.variables().items():
            monkeypatch.setenv(name, value)
        yield served
