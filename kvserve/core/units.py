"""Quantities as people type them. Each parser raises ValueError with what to write instead."""

import re

KIB = 2**10
MIB = 2**20
GIB = 2**30

_LARGEST = 2**60
_QUANTITY = re.compile(r"(\d[\d,._' ]{0,30}|\.\d{1,20}) ?([a-z%]*)", re.ASCII)
_GROUPED = re.compile(r"[1-9]\d{0,2}([,_' ]\d{3})+(\.\d+)?")
_SIZE_UNITS = {"b": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_TOKEN_UNITS = {"": 1, "tokens": 1, "k": KIB, "ki": KIB, "m": MIB, "mi": MIB}
_SECONDS = {
    name: seconds
    for names, seconds in (
        (("ms",), 0.001),
        (("", "s", "sec", "secs", "second", "seconds"), 1),
        (("m", "min", "mins", "minute", "minutes"), 60),
        (("h", "hr", "hour", "hours"), 3600),
    )
    for name in names
}


def _quantity(value: object, example: str) -> tuple[float, str]:
    text = " ".join(str(value).lower().split())
    match = _QUANTITY.fullmatch(text)
    if not match:
        raise ValueError(f"cannot read {value!r}; write it like {example}")
    digits, unit = match[1].strip(), match[2]
    if _GROUPED.fullmatch(digits):
        if unit not in ("", "tokens", "b") and re.fullmatch(r"\d+,\d{3}", digits):
            plain, decimal = digits.replace(",", ""), digits.replace(",", ".")
            raise ValueError(f"{value!r} is ambiguous; write {plain}{unit} or {decimal}{unit}")
        digits = re.sub(r"[,_' ]", "", digits)
    try:
        number = float(digits.replace(",", "."))
    except ValueError:
        raise ValueError(f"cannot read {value!r}; write it like {example}") from None
    if number > _LARGEST:
        raise ValueError(f"{value!r} is too large; write it like {example}")
    return number, unit


def parse_size(value: object) -> int:
    """Bytes. 8G and 8GiB are powers of 1024, 8GB of 1000."""
    number, unit = _quantity(value, "8GiB or 512MiB")
    if not unit and 0 < number < MIB:
        raise ValueError(f"{value!r} has no unit; write {number:g}GiB or {number:g}MiB")
    if unit and unit not in _SIZE_UNITS:
        raise ValueError(f"{value!r} has an unknown unit; write it like 8GiB or 512MiB")
    return round(number * _SIZE_UNITS[unit or "b"])


def parse_tokens(value: object, minimum: int = 1) -> int:
    """A count. k and K are 1024."""
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", str(value).strip()):
        raise ValueError(f"{value!r} is ambiguous; write {str(value).replace('.', '')}")
    number, unit = _quantity(value, "4096 or 32k")
    count = number * _TOKEN_UNITS.get(unit, 0.0)
    if unit not in _TOKEN_UNITS or count != int(count):
        raise ValueError(f"{value!r} is not a whole number; write it like 4096 or 32k")
    if not minimum <= count <= GIB:
        raise ValueError(f"{value!r} is out of range; write a number from {minimum} to {GIB}")
    return int(count)


def parse_duration(value: object) -> float:
    """Seconds, from 90, 90s, 20m or 1h30m."""
    parts = re.findall(r"[^a-z]+[a-z]*", str(value).strip().lower())
    quantities = [_quantity(part, "30s or 20m") for part in parts]
    if not str(value).strip()[:1].isdigit() or any(unit not in _SECONDS for _, unit in quantities):
        raise ValueError(f"cannot read {value!r}; write it like 30s or 20m")
    return sum(number * _SECONDS[unit] for number, unit in quantities)


def parse_number(value: object) -> float:
    number, unit = _quantity(value, "4 or 2.5")
    if unit:
        raise ValueError(f"{value!r} is not a number; write it like 4 or 2.5")
    return number


def parse_fraction(value: object) -> float:
    number, unit = _quantity(value, "0.92 or 92%")
    share = round(number / 100, 10) if unit == "%" else number
    if not unit and 1 < share <= 100:
        raise ValueError(f"{value!r} is above 1; write a share such as 0.92 or 92%")
    if unit not in ("", "%") or not 0 < share <= 1:
        raise ValueError(f"{value!r} is not a share above 0 and up to 1; write it like 0.92 or 92%")
    return share


def format_size(size: float) -> str:
    for unit, name in ((2**40, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if abs(size) >= unit:
            digits = 2 if abs(size) < 10 * unit else 1
            return f"{size / unit:.{digits}f}".rstrip("0").rstrip(".") + f" {name}"
    return f"{size:.0f} B"


def size_literal(size: int) -> str:
    """The shortest profile spelling that reads back as exactly this size."""
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size and size % unit == 0:
            return f"{size // unit}{name}"
    return f"{size}B"


def tokens_literal(count: int) -> str:
    """The shortest profile spelling that reads back as exactly this count."""
    return f"{count // KIB}k" if count and count % KIB == 0 else str(count)


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
