"""SGLang's names for the methods of speculation."""

ALGORITHMS = {"mtp": "NEXTN", "eagle3": "EAGLE3", "draft": "STANDALONE", "ngram": "NGRAM"}
METHODS = {word: method for method, word in ALGORITHMS.items()} | {"EAGLE": "mtp"}
