"""Methods and draft token sources, compared by replay."""

from benchmarks.setup import GPT2, SMOLLM2_135M, SMOLLM3, run_tokentiming


def ensure_recording(setup):
    """Return the path of SmolLM3's recording, created once per `limit` and `temperature`."""
    if not (path := setup.get_result_path(f"recording-of-{setup.limit}")).exists():
        (partial_path := path.with_suffix(".part")).unlink(missing_ok=True)
        run_tokentiming(
            "record",
            "-m",
            setup.find_gguf(SMOLLM3),
            *setup.build_prompt_flags(),
            "-o",
            partial_path,
        )
        partial_path.rename(path)
    return path


def compare_methods(setup):
    """Compare the methods and the proposers on SmolLM3-3B, by replay."""
    methods = ["tree", "tree,lookup=off", "tree,recycle=off", "tree,learn=off"]
    methods += ["tree,noise=off"] if setup.temperature else []
    chain_methods = ["slem"] if setup.temperature else ["paper", "paper,int8=off", "slem", "tli"]
    for drafts, names in (
        (["none", SMOLLM2_135M], [*methods, "tree,int8=off", *chain_methods]),
        ([GPT2], ["tree", *chain_methods]),
    ):
        flags = [*(f"-d{name}" for name in drafts), *(f"--method={name}" for name in names)]
        run_tokentiming("replay", ensure_recording(setup), *flags)
