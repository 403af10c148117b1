"""Made-up secrets, under many names and in many shapes."""

import json
import random
import string
from dataclasses import dataclass, field

OWNERS = ("", "HF_", "MY_", "OPENAI_", "AWS_", "REDIS_", "WANDB_", "LMCACHE_REMOTE_", "db_")
KINDS = (
    *("TOKEN", "API_KEY", "APIKEY", "KEY", "SECRET", "SECRET_KEY", "SECRET_ACCESS_KEY", "PASSWORD", "PASSWD"),
    *("PASS", "PASSPHRASE", "CREDENTIALS", "AUTH", "PAT", "COOKIE", "TOKEN_2", "TOKEN_PROD", "accessToken"),
)
PREFIXES = ("hf_", "sk-", "sk-proj-", "ghp_", "github_pat_", "glpat-", "xoxb-", "nvapi-", "AIza", "gsk_")
CARRIERS = (
    "http://bob:{}@127.0.0.1:9",
    "redis://:{}@127.0.0.1:9/0",
    "https://{}@example.invalid/repo.git",
    "https://example.invalid/model?sv=1&sig={}",
    "https://example.invalid/model?access_token={}&x=1",
    "Authorization: Bearer {}",
    "x-api-key: {}",
    "host=db;Password={};port=5432",
    '{{"store": {{"secret_key": "{}"}}}}',
    '{{"headers": {{"X-Auth-Token": "{}"}}}}',
)
AWKWARD = ("", "", "", "!#%", " two", "'", '"', "\\", "/+=", "é")


@dataclass
class Planted:
    """`cores` are the random parts, which no quoting or escaping changes."""

    seed: int
    cores: list[str] = field(default_factory=list)

    def __post_init__(self):
        self.random = random.Random(self.seed)

    def core(self):
        self.cores.append("Z7" + "".join(self.random.choices(string.ascii_letters + string.digits, k=22)))
        return self.cores[-1]

    def by_look(self):
        return self.random.choice([*CARRIERS, *(prefix + "{}" for prefix in PREFIXES)]).format(self.core())

    def variable(self):
        choice = self.random.choice
        if choice((True, False)):
            return f"{choice(('PROXY', 'NOTE', 'REMOTE'))}_{len(self.cores)}", self.by_look()
        kind = choice(KINDS)
        return f"V{len(self.cores)}_{choice(OWNERS)}{kind}", self.core() + (
            "" if kind == "TOKEN_PROD" else choice(AWKWARD)
        )

    def flag(self):
        choice = self.random.choice
        if choice((True, False, False)):
            name, value = choice(("--api-key", "--hf-token", "--api_key")), self.core() + choice(AWKWARD)
        else:
            name, value = self.variable()
            name = choice(["--" + name.lower().replace("_", "-"), f"--extra-config.{name}"])
        return choice(([name, value], [f"{name}={value}"]))

    def section(self, program):
        return {
            "command": [program, *self.flag()],
            "args": [word for _ in range(3) for word in self.flag()],
            "env": dict(self.variable() for _ in range(3)),
        }

    def assignments(self, *backends):
        pairs = ((backend, *self.variable()) for backend in backends)
        changes = (f"backends.{backend}.env.{name}={json.dumps(value)}" for backend, name, value in pairs)
        return [word for change in changes for word in ("--set", change)]

    def found_in(self, text, *folders):
        files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
        texts = {"output": text} | {path: f"{path} {path.read_text(errors='replace')}" for path in files}
        return [
            (where, line)
            for where, content in texts.items()
            for line in content.splitlines()
            if any(core in line for core in self.cores)
        ]
