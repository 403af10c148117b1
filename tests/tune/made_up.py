"""Seeded traffic: conversations that grow, branch, repeat and share system prompts."""

import itertools
import json
import random
from array import array

from kvserve.tune.prefixes import Content, Tree


def conversations(seed, count, block=16, longest=900, outputs=(1, 2, 8, 30)):
    """Rows in Mooncake's format."""
    draw, ids = random.Random(seed), itertools.count()
    systems = [[next(ids) for _ in range(draw.choice((0, 1, 3, 8)))] for _ in range(3)]
    rows, recent = [], []
    while len(rows) < count:
        if recent and draw.random() < 0.1:
            rows.append(draw.choice(rows[-20:]) | {"timestamp": len(rows)})
            continue
        start = draw.choice(recent[-12:]) if recent and draw.random() < 0.65 else draw.choice(systems)
        start = start[: draw.randint(0, len(start))] if draw.random() < 0.15 else start
        hashes = start + [next(ids) for _ in range(draw.randint(1, max(2, 160 // block)))]
        length = len(hashes) * block - draw.randrange(block)
        if length <= longest:
            recent.append(hashes[: length // block])
            lengths = {"input_length": length, "output_length": draw.choice(outputs)}
            rows.append({"timestamp": len(rows), **lengths, "hash_ids": hashes, "block_size": block})
    return rows


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def requests_of(prompts, outputs):
    """From lists of token ids."""
    tree = Tree()
    tips = [tree.add(Content(array("q", prompt), len(prompt))) for prompt in prompts]
    return [tree.request(tip, len(p), output) for tip, p, output in zip(tips, prompts, outputs, strict=True)]
