"""What counts as a secret, by its name or by its look, and how one is hidden."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

MASK = "***"

# Names are matched in lower case, with _ between their words.
_ALWAYS_SECRET = (
    r"passw(or)?d|passphrase|passcode|secret|credential|authorization|(api|access|private)_?key"
    r"|(^|_)(pass|pwd|pw|pin)$"
)
_SECRET_WORD = r"([a-z]*token|[a-z]*keys?|o?auth|pat|creds?|cookies?|jwt|bearer|salt|sas|psk|sig|signature)"
_ABOUT_A_SECRET = (
    r"_(file|path|dir|folder|env|var|name|mode|type|scheme|method|provider|backend|map|revision|ttl|timeout"
    r"|length|url|uri|endpoint|arn|region)$|token_ids?$"
    r"|(^|_)(eos|bos|eot|pad|unk|sep|mask|stop|start|end|image|video|audio|think|special|per|first)_token$"
    r"|(^|_)(public|cache|routing|sort|partition|prompt|text|input|output|label)_keys?$"
)
_SWITCHES = frozenset({"", "0", "1", "true", "false", "yes", "no", "on", "off", "none", "null", "auto"})
_PATH = r"(~|\.\.?|/[A-Z]?[a-z]+\d*)(/[\w.@ -]*)+|[\w./-]+\.(pem|key|crt|p12|json|txt|ya?ml)"
_SETTING = r"-?\d{1,5}(\.\d+)?|<.*>|\[[A-Z]+\]"
_REFERENCE = r"\"?\$([{(@].*|[A-Z_][A-Z\d_]*\b.*)|\.\.\.|\*+"

# Each pattern's first group is the secret. They are compiled on first use, which `health` never reaches.
_SHAPES = (
    r"(?<![A-Za-z\d])((?:hf_|api_org_|gh[pousr]_|gsk_|r8_|npm_|AIza|dapi)(?=[A-Za-z\d]{20})[\w-]++"
    r"|(?:[sr]k[-_]|github_pat_|glpat-|xox[a-z]-|xapp-|nvapi-|xai-|pplx-|pypi-|dckr_pat_|tskey-|lsv2_|dop_v1_"
    r"|wandb_v1_|hv[sb]\.|ya29\.)(?=[\w-]{0,60}[A-Za-z\d]{12})(?=[\w-]{0,60}[A-Z\d]|[a-z]{16})[\w-]{16,}+"
    r"|AIza[\w-]{35}|glpat-[\w-]{20,}+|A[KS]IA[A-Z\d]{16}|(?<![_-])(?:eyJ|SG\.)[\w-]{8,}+\.[\w.-]{8,}+)",
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----\s*+((?:(?!-----)[\s\S])++)",
    r"(?i:\bbearer)(?: |%20)(?![a-z]{1,15}\b)([\w.~+/=-]{6,}+)",
    r"://[^/\s:@\"']*+:(?!\d+[/\"',])([^\s\"/]{1,999}|(?:(?!://)[^\s\"@])++)@",
    r"https?://([\w.~%-]{12,}+)@",
    r"(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/([\w/-]++)",
)
_NAME = r"(?<![\w.-])(?P<name>[\w.-]++)(?P<sign>\\?[\"']\s*+:\s*+|=|: ?)"
_NAMED_VALUE = (
    rf"{_NAME}\[?(?P<quote>\\?[\"'])?(?P<scheme>(?i:bearer|basic|token) )?"
    r"(?P<value>(?(quote)(?:(?!(?P=quote))(?:\\.|.)){1,4096}+|[^\s\"',;&\]}]{1,4096}+))"
)
_SHORTEST_SOUGHT = 4
_SHORTEST_INSIDE_A_WORD = 8


def is_secret(name: str, value: str) -> bool:
    """Whether the name of this variable, flag or key marks its value as a secret."""
    words = "_".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name[-100:])).lower()
    if value.lower() in _SWITCHES or re.search(_ABOUT_A_SECRET, words) or re.fullmatch(_PATH, value):
        return False
    if name == "-hft" or re.search(_ALWAYS_SECRET, words):
        return True
    if re.search(rf"(^|_){_SECRET_WORD}$", words) and words not in ("key", "keys"):
        return not re.fullmatch(_SETTING, value)
    # As in HF_TOKEN_PROD. Most such names are settings, so the value must look the part too.
    is_hinted = re.search(rf"(^|_)({_SECRET_WORD}|tokens|pass|pwd|licen[sc]e|session)(_|$)", words)
    return bool(is_hinted) and _looks_random(value)


def secrets_of(data: object, name: str = "") -> set[str]:
    """The secrets in variables, the words of a command, or a profile. `name` is what the data is called."""
    if isinstance(data, Mapping):
        return {secret for key, value in data.items() for secret in secrets_of(value, str(key))}
    if isinstance(data, list | tuple):
        words = [item for item in data if isinstance(item, str)]
        return {secret for item in data for secret in secrets_of(item, name)} | set(_in_command(words))
    if not isinstance(data, str):
        return set()
    text = data.strip()
    return {text, *_in_text(text)} if name and is_secret(name, text) else set(_in_text(text))


@lru_cache(maxsize=4096)  # a search plans one profile many times
def _in_text(text: str) -> frozenset[str]:
    found = {text[start:end] for start, end in _spans(text)}
    # A command may stand in one string: after `sh -c`, or as a list in --set.
    words = re.findall(r"""(?<![^\s,\[])(?:"[^"]*+"|'[^']*+')|[^\s,\[\]]++""", text)
    found.update(_in_command([word.strip("\"'") for word in words]) if len(words) > 1 else ())
    with suppress(ValueError, RecursionError):
        found |= secrets_of(json.loads(text, parse_int=str)) if text.startswith("{") else set()
    return frozenset(found)


def _in_command(words: Sequence[str]) -> Iterator[str]:
    flag, is_first = "", False
    for word in words:
        name, equals, value = word.partition("=")
        if re.fullmatch(r"--[A-Za-z][\w.-]*|-[A-Za-z]{1,6}", name):
            flag, is_first = "" if equals else name, True
        elif flag:
            # vLLM takes several keys after one flag.
            is_another_key = flag.endswith("key") and not re.fullmatch(r"[a-z-]{1,12}", word)
            if (is_first or is_another_key) and _is_spelt_out(flag, word):
                yield word
            is_first = False
        if equals and re.fullmatch(r"[\w.-]+", name) and _is_spelt_out(name, value):
            yield value


def _spans(text: str) -> Iterator[tuple[int, int]]:
    for shape in _SHAPES:
        yield from (
            found.span(1) for found in re.finditer(shape, text) if not re.fullmatch(_REFERENCE, found[1])
        )
    for named in re.finditer(_NAME, text):
        # A value is read only after such a name, as it can hold thousands of further names.
        is_hinted = _may_name_a_secret(named["name"])
        if not (found := is_hinted and re.compile(_NAMED_VALUE).match(text, named.start())):
            continue
        name, value = found.group("name", "value")
        may_be_prose = found["sign"][0] == ":" and not (found["quote"] or found["scheme"])
        if _is_spelt_out(name, value) and (not may_be_prose or _looks_random(value)):
            yield found.span("value")


@lru_cache(maxsize=256)
def _may_name_a_secret(name: str) -> bool:
    return is_secret(name, "Rand0mEnough")


def _is_spelt_out(name: str, value: str) -> bool:
    return is_secret(name, value) and not re.fullmatch(_REFERENCE, value)


def _looks_random(value: str) -> bool:
    runs = re.findall(r"[A-Za-z\d]{8,}", value)
    return " " not in value and any(re.search(r"[A-Za-z]\d|\d[A-Za-z]|[a-z][A-Z]", run) for run in runs)


def masked(text: str) -> str:
    """Hides what can be told from the text alone."""
    pieces, done = [], 0
    for start, end in sorted(_spans(text)):
        if start >= done:
            pieces += [text[done:start], MASK]
        done = max(done, end)
    return "".join([*pieces, text[done:]])


class Mask:
    """Hides secrets that are known, wherever they are repeated."""

    def __init__(self, secrets: Iterable[str | None]) -> None:
        forms = {os.fsencode(form) for secret in filter(None, secrets) for form in _forms(secret)}
        self._forms = sorted(forms, key=len, reverse=True)
        self.longest = max(map(len, forms), default=0)

    def finds(self, text: str) -> bool:
        """A short secret, such as "test", may stand in a path by chance, so it does not count."""
        data = text.encode(errors="surrogatepass")
        return any(form in data for form in self._forms if len(form) >= _SHORTEST_INSIDE_A_WORD)

    def data(self, data: bytes) -> bytes:
        for form in self._forms:
            if len(form) >= _SHORTEST_INSIDE_A_WORD:
                data = data.replace(form, MASK.encode())
            else:
                word = re.escape(form)  # at the pattern's start, it is found quickly
                data = re.sub(rb"%b(?<![^\W_]%b)(?![^\W_])" % (word, word), MASK.encode(), data)
        return data

    def text(self, text: str) -> str:
        return masked(self.data(text.encode(errors="surrogatepass")).decode(errors="surrogatepass"))

    def words(self, words: Sequence[str]) -> list[str]:
        """Those of a command, before quoting changes how a secret is spelt."""
        own = secrets_of(words)
        mask = Mask(own)
        return [MASK if word in own else self.text(mask.text(word)) for word in words]

    def tree(self, data: Any, name: str = "") -> Any:
        if isinstance(data, Mapping):
            return {key: self.tree(value, str(key)) for key, value in data.items()}
        if isinstance(data, list | tuple):
            is_command = all(isinstance(item, str) for item in data)
            return self.words(data) if is_command else [self.tree(item, name) for item in data]
        if isinstance(data, str):
            return MASK if is_secret(name, data) else self.text(data)
        return data


def _forms(secret: str) -> set[str]:
    """Programs print values through repr or JSON, decode URLs, and split lists of keys."""
    parts = [part.strip() for part in re.split(r"[,\n]|^(?:Bearer|Basic) ", secret)]
    plain = {secret, unquote(secret), *(part for part in parts if len(part) >= _SHORTEST_INSIDE_A_WORD)}
    return {
        form
        for each in plain
        for form in (each, repr(each)[1:-1], json.dumps(each)[1:-1], each.replace("'", "\\'"))
        if len(each) >= _SHORTEST_SOUGHT
    }
