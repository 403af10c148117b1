import shutil
import signal
from collections import defaultdict

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A shell starts its background jobs with SIGINT ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# SmolLM2, and what starts a server.
_SLOW_FIXTURES = {"smollm2", "start", "detached", "vulkan"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark a test slow for its fixtures, or as a case that its `sampled` mark leaves out."""
    sampled = defaultdict(list)
    for item in items:
        if item.get_closest_marker("engines") or item.get_closest_marker("gpu"):
            continue
        if _SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker("slow")
        elif mark := item.get_closest_marker("sampled"):
            sampled[item.function, *mark.args].append(item)
    for (_, count), cases in sampled.items():
        quick = {len(cases) * at // count for at in range(count)}
        for at in set(range(len(cases))) - quick:
            cases[at].add_marker("slow")


@pytest.fixture(scope="session")
def cache_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def private_folders(monkeypatch, tmp_path, cache_folder):
    """No test touches the user's state, another test's starts, or the hub unless it asks for that."""
    shutil.rmtree(cache_folder / "evidence", ignore_errors=True)
    monkeypatch.setenv("KVSERVE_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.setenv("KVSERVE_CACHE_DIR", str(cache_folder))
    monkeypatch.setenv("KVSERVE_ENGINES_DIR", str(tmp_path / "engines"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)


@pytest.fixture(scope="session")
def smollm2():
    from tests.support import SMOLLM2, hub_model

    return hub_model(SMOLLM2)


@pytest.fixture(scope="session")
def smollm2_gguf(smollm2, tmp_path_factory):
    from kvserve.fetch.convert import convert

    target = tmp_path_factory.mktemp("gguf") / "smollm2.gguf"
    convert(smollm2, target, lambda done, total: None)
    return target


@pytest.fixture
def vulkan(monkeypatch):
    """llama-server sees one real device, Vulkan0: the CPU, behind Mesa's software driver."""
    from tests import support

    support.program("llama-server")
    driver = next(support.tools_folder().glob("vulkan/share/vulkan/icd.d/lvp_icd*.json"), None)
    if driver is None:
        support.unavailable("Mesa's software Vulkan driver is not installed; run .ci/install vulkan")
    monkeypatch.setenv("VK_ICD_FILENAMES", str(driver))
    # Unless it is named, a software device is skipped.
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("LP_NUM_THREADS", "1")
    # The driver only emulates cooperative matrices.
    monkeypatch.setenv("GGML_VK_DISABLE_COOPMAT", "1")
    monkeypatch.setenv("GGML_VK_DISABLE_COOPMAT2", "1")
    # Compiling the shaders takes a minute, so they are kept between runs.
    monkeypatch.setenv("MESA_SHADER_CACHE_DIR", str(support.tools_folder() / "vulkan/shaders"))
