"""Finding an installed SGLang."""

from kvserve.backends.contract.records import Engine
from kvserve.backends.sglang import history
from kvserve.backends.shared import hf_engine
from kvserve.profile.schema import Options


def find_build(options: Options) -> Engine | None:
    return hf_engine.find_engine(options, "sglang", ("-m", "sglang.launch_server"), history.NEWEST)
