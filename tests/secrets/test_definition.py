"""What is a secret, and what only sounds like one."""

import pytest

from kvserve.backends import get_backend
from kvserve.core.engines import BACKENDS
from kvserve.core.secrets import Mask, masked, secrets_of

COMMIT = "9d2b1c0e7f4a8b3c6d5e2f1a0b9c8d7e6f5a4b3c"


@pytest.mark.parametrize(
    "data",
    [
        {"MAX_TOKENS": "131072", "TOKENIZERS_PARALLELISM": "false", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"},
        {"SGLANG_UNIBOOST_ALPHA_US_PER_TOKEN": "2.5", "VLLM_MAX_STOP_TOKEN_IDS": "128009,128001"},
        {"HF_TOKEN_PATH": "token", "GOOGLE_APPLICATION_CREDENTIALS": "/etc/gcp.json", "SSL_KEY": "tls/a.pem"},
        {"SSH_AUTH_SOCK": "/tmp/ssh-Xa1b2C3d/agent.7", "PWD": "/Data/A1", "GIT_COMMIT": COMMIT},
        {"HTTPS_PROXY": "http://proxy:3128", "REPO": "ssh://git@host:22/a@b", "VLLM_USE_FASTOKENS": "2"},
        ["--tokenizer", "org/Qwen3-8B", "--tokenizer-revision", COMMIT, "--revision", COMMIT],
        ["--api-key-file", "keys", "--ssl-keyfile", "k", "--hf-token", "--max-num-batched-tokens", "8192"],
        ["--model", "sk-telecom/a-long-model-name", "--served-model-name", "task-Specific1234567890abc"],
        ["--hf-overrides", '{"eos_token": "<|im_end|>", "pad_token": "PAD", "cache_key": "v1", "key": "a"}'],
        ["--override-kv", "tokenizer.ggml.add_bos_token=bool:false,tokenizer.ggml.eos_token_id=int:2"],
        ["--chat-template", "{% set bos_token='<s>' %}{{ m|sort(key='role') }} Bearer tokens: none"],
        ["sh", "-c", 'HF_TOKEN="$HF_TOKEN" exec vllm --api-key "${KEY}" "$@"'],
    ],
)
def test_settings_are_no_secrets(data):
    assert secrets_of(data) == set()


def test_only_the_engines_flags_for_keys_are_secret():
    names = {
        name for each in BACKENDS for flag in get_backend(each).catalogue.presence for name in flag.names
    }
    secret = {name for name in names for value in ("4096", "org/Model-7B") if secrets_of([name, value])}
    takes_value = {
        name
        for each in BACKENDS
        for flag in get_backend(each).catalogue.presence
        if flag.arity != "0"
        for name in flag.names
    }
    assert secret & takes_value == {
        *("--api-key", "--api_key", "--admin-api-key", "--hf-token", "-hft", "--ssl-keyfile-password")
    }


@pytest.mark.parametrize(
    ("data", "secrets"),
    [
        ({"REDIS_PASS": "swordfish", "DB_PASSWORD": "1234"}, {"swordfish", "1234"}),
        ({"AWS_SECRET_ACCESS_KEY": "/Xk3+b/Q9"}, {"/Xk3+b/Q9"}),
        ({"HF_ENDPOINT": "https://bob:p@ss@mirror/hub"}, {"p@ss"}),
        (["--api-key", "first", "2nd", "--seed", "1"], {"first", "2nd"}),
        (["-hft", "abcdef"], {"abcdef"}),
        (["env", "MY_TOKEN=a b", "vllm"], {"a b", "a"}),
        (["sh", "-c", "vllm serve --api-key 'a b'"], {"a b"}),
        (["--config", '{"api_keys": ["one1", "two2"]}'], {"one1", "two2"}),
        (["--config", '{"password": 123456}'], {"123456"}),
    ],
)
def test_secrets_are_found(data, secrets):
    assert secrets_of(data) == secrets


def test_a_message_keeps_all_but_the_secret():
    assert masked("http://bob:hunter2@hub:80 cannot be reached") == "http://bob:***@hub:80 cannot be reached"
    prose = "--api-key shows the key; one token: connection refused. Bearer authentication, HF_TOKEN=..."
    assert masked(prose) == prose


def test_a_short_secret_does_not_spoil_longer_words():
    assert Mask(["test"]).text("the latest key is 'test'") == "the latest key is '***'"
