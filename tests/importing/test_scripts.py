"""Scripts with branches, loops and functions, judged by what bash starts."""

# ruff: noqa: E501 (a script reads best as it is written)

import os
import shlex
import shutil
import subprocess

import pytest

from kvserve.core.errors import UsageError
from kvserve.importing.discovery import servers_in_text
from kvserve.importing.records import Reading
from kvserve.importing.translation import translate
from tests.importing.support import imported, messages

SCRIPTS = {
    "if": 'if [ "${FAST:-0}" = 1 ]; then\n exec vllm serve m\nelse\n exec vllm serve m --a\nfi',
    "elif": "N=2\nif (( N > 2 )); then A=x; elif [[ $N -eq 2 && ! ( -n $B || a == b ) ]]; then A=y; else A=z; fi; vllm serve $A",
    "exec ends it": "if true; then exec vllm serve a; fi\nvllm serve b",
    "case": 'case "${SIZE:-big}" in\n small|s) C=1 ;;\n (b*)\n C=2\n ;;\n *) exit 1\nesac\nvllm serve m --c $C',
    "case of digits": 'n="${N:-5}"; case "$n" in ""|*[!0-9]*) exit 1 ;; esac; case "${S:-}" in off|0) n=0 ;; esac; vllm serve m --n $n',
    "and or": 'A=(m); [ -n "$X" ] && A+=(--x "$X"); [ -z "$Y" ] && A+=(--y "a b") || A+=(--z); test 1 -lt 2 -a a != b || { exit 1; }; vllm serve "${A[@]}"',
    "unquoted test": "A=a; [ -n $UNSET ] && A=b; [ $UNSET = 1 ] && A=c; vllm serve $A",
    "switch as a command": "ON=true; OFF=false; A=; if $ON; then A=--a; fi; $OFF && A=--b; vllm serve m $A",
    "regular expression": 'C=4096; [[ "$C" =~ ^[0-9]+$ ]] || C=1; [[ yes =~ ^(no|off)$ ]] && C=2; vllm serve m --c $C',
    "pattern": 'M=org/Qwen-AWQ; [[ $M == *AWQ* ]] && Q=awq; [[ $M == "*AWQ*" ]] && Q=no; vllm serve $M --q $Q',
    "functions": 'die() { echo "$1"; exit 1; }\nfunction on { [ "$1" = 1 ]; }\nunused() { vllm serve no; }\nC=1\nmain() {\n local C=2 D\n on 0 && die x\n start "$@" --c $C\n}\nstart()\n{\n vllm serve m "$@"\n}\nf() { local C=3; return 1; }\nf || main "$@" --d $C',
    "main guard": 'main() { vllm serve m; }\nif [[ "${BASH_SOURCE[0]}" == "$0" ]]; then main "$@"; fi',
    "output of a function": 'size() { echo note >&2; case $1 in a) echo 1;; *) echo 2;; esac; }; vllm serve m --c "$(size b)"',
    "options": 'set -- --ctx 9 -v rest\nwhile [[ $# -gt 0 ]]; do\n case $1 in\n --ctx|-c) C="$2"; shift 2;;\n -v) V=--v; shift;;\n *) break;;\n esac\ndone\nvllm serve "$@" --c $C $V',
    "no options": 'C=1; while getopts "c:" o; do case $o in c) C=$OPTARG;; esac; done; shift $((OPTIND-1)); vllm serve m --c $C',
    "filter": 'set -- m --drop 1 --keep "a b"\nA=(); s=0\nfor a in "$@"; do\n if [ $s = 1 ]; then s=0; continue; fi\n case "$a" in --drop) s=1; continue ;; esac\n A+=("$a")\ndone\nvllm serve "${A[@]}"',
    "counter": "i=0; A=; while [ $i -lt 3 ]; do A+=x$i; ((i++)); done; vllm serve $A",
    "arithmetic": "K=64; N=$((K / 16)); vllm serve m --c $(( K*1024 * $N )) --d $((1 << 4)) --e $((7 % 4 - 9 / 2))",
    "edits": 'M=/a/b/Q-8B.q4.gguf; vllm serve ${M##*/} ${M%.*} ${M%%.*} ${M#/a} "${M,,}" ${M//./_} ${M:1:3} ${#M} $(basename "$M" .gguf)',
    "arrays": 'A=(a "b c" d); E=(); vllm serve "${A[1]}" ${#A[@]} "${A[@]:1}" "${E[@]}" ${E[@]+"${E[@]}"} ${A[@]+"${A[@]}"} "${A[*]}" $A',
    "table": 'declare -A C=([s]=1 [b]=2); C[x]=3; K=b; N=K; vllm serve m "${C[$K]}" ${C[x]} ${C[no]:-4} ${!N}',
    "operand": 'T="a b"; M=$1; vllm serve "${M:-m}" ${T:+--t "$T"} ${U:+--u "$U"} "${R:-a\\.b}" "${J:-\'q\'}"',
    "subshell": "C=1; (C=2; cd /); echo | C=3; vllm serve m --c $C",
    "separator": 'IFS=,; G=0,1,2; A=($G); unset IFS; vllm serve m --tp ${#A[@]}',
    "variable for a function": 'f() { vllm serve m --c ${C:-1}; }; C=2 f',
    "here document": 'C=1; cmd=$(cat <<- EOF\nvllm serve m \\\n--c $C\nEOF\n)\neval $cmd',
    "set in another branch": 'if [ "$FP8" = 1 ]; then KV="--kv fp8"; A=(--a); fi; vllm serve m $KV "${A[@]}"',
    "fall through": "case a in a) A=--a ;& b) A+=b ;; c) A=c ;; esac; vllm serve m $A",
    "go on testing": "case ab in a*) A=--a ;;& c) A=c ;;& *b) A+=b ;; *) A=d ;; esac; vllm serve m $A",
    "indices": 'M=(a b); for i in "${!M[@]}"; do A+=$i${M[$i]}; done; vllm serve $A',
    "links": 'S="$0"; while [ -h "$S" ]; do S="$(readlink "$S")"; done; vllm serve "$(CDPATH= cd -P "$(dirname "$S")" && pwd)/m"',
    "unset in a comparison": "A=a; (( BIG > 0 )) && A=b; [[ $BIG -eq 0 ]] && A+=c; vllm serve $A",
    "eval": 'C=1; eval "C=2"; J=\'{"a": 1}\'; eval "vllm serve m --c $C --j \'$J\'"',
    "redirections": "exec 3> >(cat) 2>&1\nL=$(date +%Y%m%d_%H%M)\nif true; then A=1; fi >/dev/null\nvllm serve m --a $A",
    "cd and pwd": 'D="$(cd "$(dirname "${BASH_SOURCE[0]}")" >/dev/null 2>&1 && pwd)"; vllm serve "$D/m"',
    "parent": 'D=$(cd -- "$(dirname -- "$0")/.." && pwd -P); vllm serve "$D/m"',
    "trimmed": 'vllm serve "${0%/*}/m" "${BASH_SOURCE%/*}/n"',
    "realpath": 'vllm serve "$(dirname "$(realpath "$0")")/m" `dirname $(readlink -f "${BASH_SOURCE[0]:-$0}")`',
    "pushd": 'pushd "$(dirname "$0")" >/dev/null; D=$PWD; popd >/dev/null; vllm serve "$D/m"',
    "source": 'cd "$(dirname "$0")"; if [ -f .env ]; then set -a; . ./.env; set +a; fi; [ -f no.env ] && source no.env; vllm serve m --c ${CTX:-1}',
    "library": 'source "$(dirname "$0")/common.sh"; serve m',
    "xargs": 'cd "$(dirname "$0")"; export $(grep -v "^#" .env | xargs); vllm serve m --c $CTX',
    "another script": 'CTX=7 bash "$(dirname "$0")/inner.sh" m',
}  # fmt: skip


@pytest.fixture
def folder(tmp_path):
    (tmp_path / ".env").write_text("# the context\nCTX=4096\n")
    (tmp_path / "common.sh").write_text('serve() { vllm serve "$@" --c 2; }\n')
    (tmp_path / "inner.sh").write_text('vllm serve "$1" --c "${CTX:-1}"\n')
    return tmp_path


def servers_in_file(folder, text):
    path = folder / "start.sh"
    path.write_text(text)
    return servers_in_text(text, Reading(str(path), folder))


@pytest.mark.skipif(not shutil.which("bash"), reason="bash is the judge")
@pytest.mark.parametrize("name", SCRIPTS)
def test_the_arguments_are_those_that_bash_passes(name, folder):
    [server] = servers_in_file(folder, SCRIPTS[name])
    stub = folder / "vllm"
    stub.write_text(f"#!/bin/sh\nprintf '%s\\n' \"$@\" >> {shlex.quote(str(folder))}/argv\n")
    stub.chmod(0o755)
    env = {"PATH": f"{folder}:{os.environ['PATH']}"}
    subprocess.run(["bash", folder / "start.sh"], env=env, check=True, capture_output=True, timeout=60)
    assert ["serve", *server.words] == (folder / "argv").read_text().splitlines()
    assert not messages(server.place, "warning")


COMPOSE = """
services:
  chat:
    image: vllm/vllm-openai
    environment: [LONG, "FP8=${FP8:-0}"]
    entrypoint:
      - bash
      - -c
      - |
        if [ "$$FP8" = 1 ]; then
          exec vllm serve "$$@" --kv-cache-dtype fp8
        else
          exec vllm serve "$$@" --max-model-len "$${LONG:-4096}"
        fi
      - --
    command: [org/m]
"""


def test_an_entry_point_follows_its_defaults_and_says_so(tmp_path):
    result = imported(COMPOSE)
    assert (result.tree["context"], result.tree["kv_cache"]["precision"]) == (4096, "auto")
    assert (
        "By default, the `if` on line 1 of the script takes its `else` branch. "
        "Another value of FP8 would change --kv-cache-dtype, --max-model-len."
    ) in messages(result, "info")
    assert not messages(result, "warning")
    (tmp_path / ".env").write_text("ON=1\nFP8=${ON}\n")
    assert imported(COMPOSE, folder=tmp_path).tree["kv_cache"]["precision"] == "fp8_e4m3"


def test_a_variable_that_compose_fills_into_the_script_is_named_too():
    assert "Another value of FP8 would" in messages(imported(COMPOSE.replace('"$$FP8"', '"${FP8:-0}"')))


def test_the_variable_that_is_named_is_the_one_that_a_user_sets():
    text = 'mode="${MODE:-a}"\n[ $mode = b ] && A=--enforce-eager\nvllm serve org/m ${A:-}'
    assert "line 2 fails. Another value of MODE would change --enforce-eager." in messages(imported(text))


@pytest.mark.parametrize(
    ("test", "holds"),
    [
        ("[ -f /models/big ]", True),
        ('[ "$(nvidia-smi -L | wc -l)" -gt 1 ]', False),
        ("nvidia-smi", True),
        ('[ "$(uname -s)" = Linux ]', True),
    ],
)
@pytest.mark.parametrize(("flag", "severity"), [("--max-model-len", "warning"), ("--port", "info")])
def test_a_guess_is_a_warning_where_the_cache_depends_on_it(test, holds, flag, severity):
    result = imported(f"if {test}; then N=2000; else N=1000; fi\nvllm serve org/m {flag} $N")
    assert (2000 if holds else 1000) in (result.tree["context"], result.tree["server"].get("port"))
    assert f"Otherwise {flag} would differ" in messages(result, severity)


def test_a_value_that_kubernetes_fills_in_is_not_taken_as_unset():
    text = """
kind: Pod
spec:
  containers:
  - image: vllm/vllm-openai
    command: [sh, -c, 'vllm serve org/m --max-model-len ${LEN:-1}']
    env: [{name: LEN, valueFrom: {configMapKeyRef: {name: elsewhere, key: LEN}}}]
"""
    assert "Left out: --max-model-len" in messages(imported(text), "warning")


@pytest.mark.parametrize("name", ["LLAMA_ARG_SWA_FULL", "LLAMA_ARG_NO_KV_OFFLOAD"])
def test_a_switch_whose_variable_comes_from_outside_is_not_turned_on(name):
    result = imported(f"docker run -e {name} x/llama.cpp -hf a/b")
    assert result.tree == imported("docker run x/llama.cpp -hf a/b").tree
    assert f"${name} has no value" in messages(result, "warning")


@pytest.mark.parametrize("size", ["$((SLOTS * 4096))", "$(($1 * 2))", "${SIZE[$(gpu)]:-1}", "$(free-memory)"])
def test_a_size_that_the_text_does_not_give_is_left_out(size):
    result = imported(f"SIZE=(1 2)\nllama-server -hf a/b -c {size}")
    assert "context" not in result.tree
    assert "Left out: -c" in messages(result, "warning")


def test_guards_are_passed():
    text = """
usage() { echo "usage: $0 MODEL"; exit 1; }
[ $# -ge 1 ] || usage
if [ -z "$TOKEN" ]; then exit 1; fi
command -v vllm >/dev/null || exit 1
if [ -f server.pid ]; then exit 0; fi
vllm serve org/m --max-model-len 64
"""
    result = imported(text)
    assert result.tree["context"] == 64
    assert "starts no server without TOKEN" in messages(result, "info")


def test_a_service_script_is_read_as_started():
    text = """
running() { [ -f pid ] && ps -p "$(cat pid)"; }
start() {
  if running; then return 0; fi
  if lsof -i :8000; then exit 1; fi
  IFS=, read -ra GPUS <<< "$(list-gpus)"
  nohup vllm serve "${1:-org/m}" -tp ${#GPUS[@]} &
}
stop() { running || return; while running; do sleep 1; done; }
case "${1:-help}" in start) start "$2";; stop) stop;; restart) stop; start;; help) echo usage;; esac
"""
    result = imported(text)
    assert result.tree["model"] == {"hf": "org/m"}
    assert "without $1, which was taken to be start" in messages(result, "info")
    assert "Left out: -tp" in messages(result, "warning")


def test_a_drop_in_replaces_the_command_and_an_instance_has_no_value():
    result = imported(
        "[Service]\nExecStart=vllm serve a\nExecStart=\nExecStart=vllm serve b --max-model-len %i"
    )
    assert result.tree["model"] == {"hf": "b"}
    assert "%i has no value" in messages(result, "warning")


def test_branches_with_no_default_are_a_choice():
    text = 'case "$1" in\n a) N=1;;\n b) N=2;;\n stop) exit;;\n *) exit 1;;\nesac\nvllm serve org/$1 --max-model-len $N'
    with pytest.raises(UsageError, match=r"(?s)2 servers.*for a: vLLM, org/a.*for b: vLLM, org/b"):
        imported(text)
    assert imported(text, "b").tree["context"] == 2


@pytest.mark.parametrize(
    "text",
    [
        'if [ -z "$X" ]; then vllm serve a & fi\nvllm serve b',
        "exec vllm serve a\nexec vllm serve b",
        "for port in 1 2; do vllm serve a --port $port & done",
    ],
)
def test_two_real_servers_stay_a_choice(text):
    with pytest.raises(UsageError, match="there are 2 servers"):
        imported(text)


def test_paths_start_from_the_scripts_own_folder(folder):
    text = 'cd "$(dirname "$0")"\n./llama-server -m models/m.gguf --mmproj p.gguf'
    result = translate(*servers_in_file(folder, text))
    assert result.tree["model"]["gguf"] == f"{folder}/models/m.gguf"
    assert f"{folder}/p.gguf" in result.text()
    assert not messages(result, "warning")
    assert "own folder is taken to be this one" in messages(imported(text), "warning")


def test_a_unit_and_a_container_are_followed_into_their_script(folder):
    unit = f"[Service]\nEnvironment=CTX=9\nExecStart={folder}/inner.sh org/m"
    compose = "services:\n  a: {image: x, volumes: ['.:/app'], command: bash /app/inner.sh org/m, environment: [CTX=9]}"
    for text in (unit, compose):
        assert servers_in_text(text, Reading("input", folder))[0].words == ("org/m", "--c", "9")


def test_an_override_file_is_not_dropped_in_silence(tmp_path):
    (tmp_path / "compose.override.yml").write_text("services:\n  chat:\n    command: [org/other]")
    [server] = servers_in_text(COMPOSE, Reading("compose.yaml", tmp_path))
    assert "compose.override.yml is not imported" in messages(translate(server), "warning")


@pytest.mark.parametrize(
    "text",
    ["f() { f; }; f", "while :; do i=$((i+1)); done", "if you like, run\n", "for example\n", "fi; done; }"],
)
def test_endless_or_broken_blocks_do_not_hide_the_server(text):
    assert imported(f"{text}\nvllm serve org/m").tree["model"] == {"hf": "org/m"}
