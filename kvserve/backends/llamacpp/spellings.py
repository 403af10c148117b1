"""llama.cpp's own words for cache types and methods of speculation."""

CACHE_TYPES = ("f32", "f16", "bf16", "f8_e4m3", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
SPECULATION_TYPES = {
    "mtp": "draft-mtp",
    "draft": "draft-simple",
    "eagle3": "draft-eagle3",
    "ngram": "ngram-simple",
}
