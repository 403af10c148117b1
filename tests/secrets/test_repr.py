import kvserve


def test_a_repr_is_short_and_holds_no_secret():
    secret = "hf_" + "aB3" * 12
    changes = {"backends.vllm.env.HF_TOKEN": secret, "backends.vllm.args": ["--api-key", secret]}
    profile = kvserve.load_profile("llama8b-fp8", changes)
    plan = kvserve.plan(profile, gpu="h100", backend="vllm")
    assert secret in plan.launch.argv
    for shown in map(repr, (profile, plan, plan.launch)):
        assert secret not in shown
        assert len(shown) < 80
