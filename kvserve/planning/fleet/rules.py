"""What `check --together` can find."""

from kvserve.core.findings import Rule, Severity

NO_ROOM = Rule(
    "together-does-not-fit",
    Severity.ERROR,
    "The servers do not fit side by side",
    "Each server is planned on the memory that those before it leave. vLLM's fraction is a share of the "
    "whole GPU, and its CUDA context comes on top. SGLang takes a share of what is free, and llama.cpp takes "
    "what its context needs. Fractions that add up to more than the GPU are refused even where the later "
    "engine would start, since it would get less than its profile says. The fix may change several profiles.",
    "request_memory in vLLM's v1/worker/utils.py",
)
IN_DOUBT = Rule(
    "together-tight",
    Severity.WARNING,
    "The servers may or may not fit side by side",
    "What a server holds is a range, or unknown where its model or a passed flag cannot be sized. This one "
    "fits if those before it take little, and not if they take much.",
    unknown=True,
)
SHARED = Rule(
    "together-shared",
    Severity.INFO,
    "Earlier servers leave less memory",
    "The figures are those of a start in the order of the command line. In another order they may differ.",
)
NO_RESTART = Rule(
    "together-restart",
    Severity.WARNING,
    "A server starts only before the others",
    "After a crash it is restarted while the others run, and would then be refused. vLLM wants its whole "
    "fraction free at each start, even where `kv_cache.size` makes it take less.",
    "request_memory in vLLM's v1/worker/utils.py",
)
PREFIXES = Rule(
    "together-offload",
    Severity.WARNING,
    "The servers' prefixes can outgrow the RAM",
    "`kv_cache.offload: auto` goes by the RAM that is free at the start, but prefixes take their room only "
    "later. So several servers can each count on the same RAM.",
)
PORT = Rule(
    "together-port",
    Severity.ERROR,
    "Two servers need the same port",
    "0.0.0.0 takes the port on every IPv4 address, and :: on every address. With data-parallel attention, "
    "SGLang also listens on a few ports from its own plus 233. `server.port: auto` meets no other server.",
    "PortArgs.init_new in SGLang's server_args.py",
)
NAME = Rule(
    "together-name",
    Severity.ERROR,
    "Two servers have the same name",
    "`up` runs one server under each name. A profile with no `name` is named after its file.",
)
