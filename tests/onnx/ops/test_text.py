import pytest
from support.oracle import Case, Fed, hold

NGRAMS = {
    "mode": "TF", "min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0,
    "ngram_counts": [0], "ngram_indexes": [0, 4], "pool_int64s": [0, 1],
}  # fmt: skip

CASES = [
    Case("StringConcat", ["string[n, c]", "string[d]"]),
    Case("RegexFullMatch", ["string[n, c]"], {"pattern": "a+"}),
    *[
        Case(
            "StringNormalizer", [x], {"is_case_sensitive": 1, "locale": "C", **more}, data_decides=bool(more)
        )
        for x in ("string[t]", "string[n, t]")
        for more in ({}, {"stopwords": ["a"]}, {"stopwords": ["b"]})
    ],
    Case("StringSplit", [Fed("string[n, c]", "a b c")], outputs=2, data_decides=True),
    Case("StringSplit", [Fed("string[n]", "a,b,c")], {"delimiter": ",", "maxsplit": 1}, 2, data_decides=True),
    *[Case("TfIdfVectorizer", [x], NGRAMS) for x in ("int64[]", "int64[t]", "int32[n, t]")],
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_against_onnxruntime(case):
    hold(case)
