"""Add evidence to the corpus.

usage: python -m tests.corpus file FILE NAME        store a recording under this name
       python -m tests.corpus model NAME CONFIG [HF_QUANT_CONFIG]     store the figures of a model
"""

import json
import re
import sys
from functools import cache
from pathlib import Path

import kvserve
from kvserve.model.config import describe_config
from tests import corpus

_KEPT_WHOLE = (
    "auto_map",
    "per_layer_config",
    "rope_scaling",
    "rope_parameters",
    "config_groups",
    "quantized_layers",
)


@cache
def keys_in_source():
    texts = (path.read_text() for path in Path(kvserve.__file__).parent.rglob("*.py"))
    return {word for text in texts for word in re.findall(r'"(\w+)"', text)}


def figures(value, middle, is_whole=False):
    """Of a list of module names, only the patterns and one layer from the middle are read."""
    if isinstance(value, dict):
        kept = (key for key in value if is_whole or key in keys_in_source())
        return {key: figures(value[key], middle, key in _KEPT_WHOLE) for key in kept}
    if isinstance(value, list):
        return [each for each in value if not re.search(rf"\.(?!{middle}\.)\d+\.[^*]*$", str(each))]
    return value


def model_row(name, config, quant_config=None):
    model = describe_config(config, quant_config)
    middle = len(model.layers) // 2
    row = {"name": name, "config": figures(config, middle), "quant_config": figures(quant_config, middle)}
    assert describe_config(row["config"], row["quant_config"]) == model, f"{name} needs a key that was cut"
    return row


def main():
    match sys.argv[1:]:
        case ["file", file, name]:
            corpus.store(name, Path(file).read_bytes())
        case ["model", name, *files] if 1 <= len(files) <= 2:
            corpus.store_model_figures(
                [model_row(name, *(json.loads(Path(each).read_text()) for each in files))]
            )
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
