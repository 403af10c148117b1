"""Named GPUs, for questions about another machine."""

import re
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from kvserve.core.errors import UsageError
from kvserve.core.names import did_you_mean
from kvserve.core.units import GIB, MIB, parse_size
from kvserve.hardware.amd import AMD
from kvserve.hardware.apple import apple_gpu
from kvserve.hardware.intel import INTEL
from kvserve.hardware.machine import Gpu, Machine
from kvserve.hardware.nvidia import NVIDIA, arch_of
from kvserve.hardware.vendor import Vendor

_MOST_GPUS = 1024


class Card(NamedTuple):
    keys: str
    name: str
    capability: tuple[int, int] | None
    nominal_mib: int
    """0 where it is a setting of the machine."""
    seen_mib: int | None = None
    """The total that an engine printed. Without one, `_typical_reserve` stands in."""
    vendor: Vendor = NVIDIA
    arch: str | None = None
    """Where it does not follow from the capability."""
    unified: bool = False
    multiprocessors: int | None = None


CARDS = (
    Card("v100 v10032", "Tesla V100 32GB", (7, 0), 32768, 32494),
    Card("v10016", "Tesla V100 16GB", (7, 0), 16384),
    Card("p40", "Tesla P40", (6, 1), 24576),
    Card("t4", "Tesla T4", (7, 5), 15360, 14912, multiprocessors=40),
    Card("2080ti", "GeForce RTX 2080 Ti", (7, 5), 11264, multiprocessors=68),
    Card("a100 a10080", "A100 80GB", (8, 0), 81920, 81151, multiprocessors=108),
    Card("a10040", "A100 40GB", (8, 0), 40960, 40326, multiprocessors=108),
    Card("a800", "A800 80GB", (8, 0), 81920, multiprocessors=108),
    Card("a30", "A30", (8, 0), 24576, multiprocessors=56),
    Card("a10", "A10", (8, 6), 23028, multiprocessors=72),
    Card("a10g", "A10G", (8, 6), 23028, multiprocessors=80),
    Card("a40", "A40", (8, 6), 46068, multiprocessors=84),
    Card("a2000", "RTX A2000 12GB", (8, 6), 12282, multiprocessors=26),
    Card("a4000", "RTX A4000", (8, 6), 16376, multiprocessors=48),
    Card("a5000", "RTX A5000", (8, 6), 24564, multiprocessors=64),
    Card("a6000", "RTX A6000", (8, 6), 49140, 48539, multiprocessors=84),
    Card("3060", "GeForce RTX 3060 12GB", (8, 6), 12288, 11906, multiprocessors=28),
    Card("3060laptop", "GeForce RTX 3060 Laptop", (8, 6), 6144, multiprocessors=30),
    Card("3070", "GeForce RTX 3070", (8, 6), 8192, multiprocessors=46),
    Card("3070laptop", "GeForce RTX 3070 Laptop", (8, 6), 8192, multiprocessors=40),
    Card("3080", "GeForce RTX 3080", (8, 6), 10240, multiprocessors=68),
    Card("3080laptop", "GeForce RTX 3080 Laptop 8GB", (8, 6), 8192, multiprocessors=48),
    Card("3080ti", "GeForce RTX 3080 Ti", (8, 6), 12288, multiprocessors=80),
    Card("3090", "GeForce RTX 3090", (8, 6), 24576, 24124, multiprocessors=82),
    Card("3090ti", "GeForce RTX 3090 Ti", (8, 6), 24576, 24124, multiprocessors=84),
    Card("4050laptop", "GeForce RTX 4050 Laptop", (8, 9), 6141, multiprocessors=20),
    Card("4060", "GeForce RTX 4060", (8, 9), 8188, 7805, multiprocessors=24),
    Card("4060laptop", "GeForce RTX 4060 Laptop", (8, 9), 8188, 7805, multiprocessors=24),
    Card("4060ti", "GeForce RTX 4060 Ti 16GB", (8, 9), 16380, multiprocessors=34),
    Card("4070", "GeForce RTX 4070", (8, 9), 12282, multiprocessors=46),
    Card("4070super", "GeForce RTX 4070 SUPER", (8, 9), 12282, multiprocessors=56),
    Card("4070ti", "GeForce RTX 4070 Ti", (8, 9), 12282, multiprocessors=60),
    Card("4070laptop", "GeForce RTX 4070 Laptop", (8, 9), 8188, multiprocessors=36),
    Card("4070tisuper", "GeForce RTX 4070 Ti SUPER", (8, 9), 16376, multiprocessors=66),
    Card("4080", "GeForce RTX 4080", (8, 9), 16376, multiprocessors=76),
    Card("4080super", "GeForce RTX 4080 SUPER", (8, 9), 16376, multiprocessors=80),
    Card("4080laptop", "GeForce RTX 4080 Laptop", (8, 9), 12282, multiprocessors=58),
    Card("4090", "GeForce RTX 4090", (8, 9), 24564, 24080, multiprocessors=128),
    Card("4090d", "GeForce RTX 4090 D", (8, 9), 24564, 24080, multiprocessors=114),
    Card("4090laptop", "GeForce RTX 4090 Laptop", (8, 9), 16376, multiprocessors=76),
    Card("l4", "L4", (8, 9), 23034, 22565, multiprocessors=58),
    Card("l20", "L20", (8, 9), 46068, multiprocessors=92),
    Card("l40", "L40", (8, 9), 46068, 45467, multiprocessors=142),
    Card("l40s", "L40S", (8, 9), 46068, 45467, multiprocessors=142),
    Card("6000ada", "RTX 6000 Ada", (8, 9), 49140, multiprocessors=142),
    Card("h100", "H100 80GB", (9, 0), 81559, 81079, multiprocessors=132),
    Card("h800", "H800 80GB", (9, 0), 81559, 81079, multiprocessors=132),
    Card("h100nvl", "H100 NVL", (9, 0), 95830, multiprocessors=132),
    Card("h20", "H20", (9, 0), 97871, multiprocessors=78),
    Card("h200", "H200", (9, 0), 143771, 143155, multiprocessors=132),
    Card("h200nvl", "H200 NVL", (9, 0), 143771, 143155, multiprocessors=132),
    Card("b200", "B200", (10, 0), 183359, 182630, multiprocessors=148),
    Card("b300", "B300", (10, 3), 275040),
    Card("5060ti", "GeForce RTX 5060 Ti 16GB", (12, 0), 16311, 15816, multiprocessors=36),
    Card("5060", "GeForce RTX 5060", (12, 0), 8151, multiprocessors=30),
    Card("5060laptop", "GeForce RTX 5060 Laptop", (12, 0), 8151, multiprocessors=26),
    Card("5070", "GeForce RTX 5070", (12, 0), 12227, multiprocessors=48),
    Card("5070laptop", "GeForce RTX 5070 Laptop", (12, 0), 8151, multiprocessors=36),
    Card("5070tilaptop", "GeForce RTX 5070 Ti Laptop", (12, 0), 12227, multiprocessors=46),
    Card("5080laptop", "GeForce RTX 5080 Laptop", (12, 0), 16303, multiprocessors=60),
    Card("5090laptop", "GeForce RTX 5090 Laptop", (12, 0), 24463, multiprocessors=82),
    Card("5070ti", "GeForce RTX 5070 Ti", (12, 0), 16303, multiprocessors=70),
    Card("5080", "GeForce RTX 5080", (12, 0), 16303, multiprocessors=84),
    Card("5090", "GeForce RTX 5090", (12, 0), 32607, 32109, multiprocessors=170),
    Card("pro6000", "RTX PRO 6000 Blackwell", (12, 0), 97887, multiprocessors=188),
    Card("dgxspark spark gb10 gb10dgxspark", "GB10 (DGX Spark)", (12, 1), 124610, 124610, unified=True),
    Card("7900xtx", "Radeon RX 7900 XTX", None, 24576, 24560, AMD, "gfx1100"),
    Card("7900xt", "Radeon RX 7900 XT", None, 20480, 20464, AMD, "gfx1100"),
    Card("w7900", "Radeon PRO W7900", None, 46080, None, AMD, "gfx1100"),
    Card("9060xt", "Radeon RX 9060 XT 16GB", None, 16384, 16304, AMD, "gfx1200"),
    Card("9070xt", "Radeon RX 9070 XT", None, 16384, 16304, AMD, "gfx1201"),
    Card("r9700", "Radeon AI PRO R9700", None, 32768, 32624, AMD, "gfx1201"),
    Card("strixhalo 8060s ryzenaimax395", "Strix Halo", None, 0, None, AMD, "gfx1151", unified=True),
    Card("mi210", "Instinct MI210", None, 65536, 65520, AMD, "gfx90a"),
    Card("mi250", "Instinct MI250 (one of its two GPUs)", None, 65536, 65520, AMD, "gfx90a"),
    Card("mi250x", "Instinct MI250X (one of its two GPUs)", None, 65536, 65520, AMD, "gfx90a"),
    Card("mi300x", "Instinct MI300X", None, 196608, 196288, AMD, "gfx942"),
    Card("mi325x", "Instinct MI325X", None, 262144, 261830, AMD, "gfx942"),
    Card("mi355x", "Instinct MI355X", None, 294912, 294896, AMD, "gfx950"),
    Card("b580", "Arc B580", None, 12288, 12216, INTEL),
    Card("b60", "Arc Pro B60", None, 24576, 24480, INTEL),
    Card("b70", "Arc Pro B70", None, 32768, 32656, INTEL),
)
_BY_KEY = {key: card for card in CARDS for key in card.keys.split()}
_NOISE = re.compile(
    r"nvidia|geforce|tesla|amd|(radeon|arc)(\(tm\))?([ -]ai)?([ -]pro)?|"
    r"instinct|intel|graphics|rtx|\brx|gpu|blackwell"
    r"|generation|sxm\d?|pcie|hbm\w*|\((r|tm)\)"
)
_EXAMPLES = "write it like rtx4090, 2xh100, sm86:24GiB, apple:32GiB or none"


def _typical_reserve(nominal: int, vendor: Vendor) -> int:
    """NVIDIA's driver keeps 448 to 769 MiB on the cards for which both totals are known."""
    if vendor is not NVIDIA:
        return 0
    return min(nominal // 20, (480 if nominal < 36_000 * MIB else 640) * MIB)


def named_machine(description: str) -> Machine:
    """`rtx4090`, `2xh100`, `sm86:24GiB`, `rtx4090+rtx3090`, `h100,l40s` or `none`."""
    if description.strip().lower() in ("none", "cpu"):
        return Machine()
    gpus: list[Gpu] = []
    for part in re.split(r"(?<!max)\+|,(?![^(]*\))", description.lower().replace("\u00d7", "x")):
        counted = re.fullmatch(r"\s*(\d{1,3}|1024) ?[x*] ?(.+)|(.+?) ?(?<!ma)[x*] ?(\d{1,2})\s*", part)
        count, name = (counted[1] or counted[4], counted[2] or counted[3]) if counted else ("1", part)
        if not 0 < int(count) <= _MOST_GPUS - len(gpus):
            raise UsageError(f"--gpu {description}: write a count from 1 to {_MOST_GPUS}")
        try:
            gpus += [_named_gpu(name.strip())] * int(count)
        except ValueError as error:
            raise UsageError(f"--gpu {description}: {error}") from None
    return Machine(tuple(replace(gpu, handle=str(index)) for index, gpu in enumerate(gpus)))


@cache
def card_called(name: str) -> Card | None:
    """By the name that a driver or `named_machine` gives it."""
    try:
        return _card(name.lower())[0]
    except ValueError:
        return None


def _named_gpu(text: str) -> Gpu:
    name, _, size = text.partition(":")
    nominal = parse_size(re.sub(r"(?<=[\d ])gb$", "gib", size)) if size else None
    if generic := re.fullmatch(r"(?:sm|cc)[_ ]?(\d{1,2})\.?(\d)a?", name):
        if not nominal:
            raise ValueError(f"add the memory, as in {name}:24GiB")
        card = Card("", f"sm{generic[1]}{generic[2]}", (int(generic[1]), int(generic[2])), 0)
    elif mac := re.fullmatch(r"(?:apple[ -]?)?(m\d)[ -]?(pro|max|ultra)?\b.*|apple.*", name):
        stated = re.search(r"(\d+) ?g(?:i?b)?\b", name)
        chip = " ".join(filter(None, mac.groups())).title() or "silicon"
        macos = map(int, re.findall(r"macos[ -]?(\d+)", name)[:1])
        return apple_gpu(nominal or (stated and int(stated[1]) * GIB), f"Apple {chip}", *macos)
    elif radeon := re.fullmatch(r"amd|(?:amd )?(gfx\w+)", name):
        return Gpu(
            name.upper(),
            AMD.name,
            None,
            nominal,
            nominal,
            nominal,
            arch=radeon[1],
            unified=radeon[1] == "gfx1151",
        )
    else:
        card, other_size = _card(name)
        nominal = nominal or other_size
    if not (nominal or card.nominal_mib):
        raise ValueError(f"add the memory that its GPU may use, as in {name}:96GiB")
    if nominal is None:
        nominal = card.nominal_mib * MIB
        total = card.seen_mib * MIB if card.seen_mib else nominal - _typical_reserve(nominal, card.vendor)
    else:
        total = nominal - _typical_reserve(nominal, card.vendor)
    # The operating system of an idle DGX Spark leaves 102 to 110 of its 121.7 GiB.
    free = int(total * 0.87) if card.unified and card.vendor is NVIDIA else total
    arch = card.arch or arch_of(card.capability)
    is_resized = card.nominal_mib and abs(nominal / MIB - card.nominal_mib) > 0.1 * card.nominal_mib
    shown = re.sub(r"\d+GB$", f"{nominal // GIB}GB", card.name) if is_resized else card.name
    return Gpu(
        shown, card.vendor.name, card.capability, total, free, nominal, unified=card.unified, arch=arch
    )


def _card(name: str) -> tuple[Card, int | None]:
    """The card, and its memory where the name states another amount than the usual one."""
    words = _NOISE.sub(" ", name)
    stated = re.search(r"(?:(?<![a-z\d])(\d{1,3})|(?<=[a-z]100)(\d\d)) ?g(?:i?b)?\b", words)
    gib = int(stated[1] or stated[2]) if stated else None
    key = re.sub(r"[^a-z\d]", "", words.replace(stated[0], " ") if stated else words)
    card = _BY_KEY.get(f"{key}{gib}") or _BY_KEY.get(key)
    if card is None:
        raise ValueError(f"unknown GPU{did_you_mean(key, _BY_KEY)}; {_EXAMPLES}")
    differs = gib and abs(gib * 1024 - card.nominal_mib) > 0.1 * card.nominal_mib
    return card, gib * 1024 * MIB if gib and differs else None
