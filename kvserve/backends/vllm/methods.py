"""vLLM's names for the methods of speculation."""

WORDS = {"mtp": "mtp", "eagle3": "eagle3", "draft": "draft_model", "ngram": "ngram"}
LIKE_NGRAM = ("ngram_gpu", "[ngram]", "suffix")
"""They too guess from the text, with no model."""
_METHODS = {word: method for method, word in WORDS.items()} | dict.fromkeys(LIKE_NGRAM, "ngram")


def method_named(word: str) -> str | None:
    return "mtp" if word.endswith("_mtp") else _METHODS.get(word)
