import numpy as np
import pytest
from ml_dtypes import int4
from support.oracle import Fed, contrib, filled, hold, ints, ones

U8 = np.uint8
OFFSETS = Fed("int32[2]", lambda sizes: [0, sizes["t"]])
NGRAMS = {"max_ngram_size": 3, "n_head_per_ngram": 2, "pad_id": 0}
HASHES = [ints(3, 5, 7), ints(11, 13, 17, 19)]
LINEAR = {"kv_num_heads": 2, "update_rule": "linear"}
DELTA = ["float32[b, s, 2, 4]", "float32[b, s, 2, 4]", "float32[b, s, 4, 3]", None, *["float32[b, s, 4]"] * 2]
PACKED_GATES, STATE = ["float32[t, 4]"] * 2, "float32[1, 4, 3, 4]"

CASES = [
    *[
        contrib(
            "GatherBlockQuantized",
            [ones(3, 16, dtype=U8), Fed("int64[b, s]", 5), ones(3, 8 // bits)],
            {"bits": bits, "block_size": 16},
        )
        for bits in (2, 4, 8)
    ],
    contrib(
        "GatherBlockQuantized",
        [ones(3, 32, dtype=int4), "int32[s]", ones(3, 2, dtype=np.float16)],
        {"block_size": 16},
    ),
    contrib(
        "GatherBlockQuantized",
        [ones(32, 3, dtype=int4), "int32[s]", ones(2, 3)],
        {"block_size": 16, "gather_axis": 1, "quantize_axis": 0},
    ),
    contrib(
        "GatherPacked", [ones(3, 34, dtype=U8), "int64[b, s]"], {"packed_type": 8, "K": 32, "output_dtype": 1}
    ),
    contrib("WordConvEmbedding", [Fed("int32[s, 5]", 1), ones(6, 1, 2, 3), ones(6), ones(4, 3)]),
    contrib("NGramHashMapping", ["int64[b, s]", *HASHES], NGRAMS, outputs=2),
    contrib(
        "VarlenNGramHashMapping",
        ["int64[t]", *HASHES, OFFSETS, None, None, None, "int32[t]", None, "int32[1]"],
        {**NGRAMS, "state_update_capacity": 3},
        outputs=4,
    ),
    contrib(
        "EngramGate",
        ["float32[b, s, 2, 4]", "float32[m, t, 2, 4]", "float32[b, s, 4]", *[ones(2, 4)] * 3],
        outputs=2,
    ),
    contrib("NGramRepeatBlock", ["int64[b, s]", "float32[b, v]"], {"ngram_size": 2}),
    contrib("BifurcationDetector", ["int64[s]", "int64[t]", np.int64(0)], outputs=2),
    contrib(
        "BifurcationDetector", ["int64[s]", "int64[t]", ints(0), "int64[s + 1]"], outputs=2, data_decides=True
    ),
    contrib(
        "DynamicQuantizeLSTM",
        [
            "float32[s, b, 3]",
            ones(2, 3, 16, dtype=U8),
            ones(2, 4, 16, dtype=U8),
            None,
            None,
            "float32[2, m, 4]",
            None,
            None,
            *[ones(2), ones(2, dtype=U8)] * 2,
        ],
        {"hidden_size": 4, "direction": "bidirectional"},
        outputs=3,
        sizes=filled("sb"),
    ),
    contrib(
        "AttnLSTM",
        [
            "float32[s, b, 3]",
            ones(1, 16, 5),
            ones(1, 16, 4),
            *[None] * 5,
            ones(1, 4, 6),
            ones(1, 2, 6),
            ones(1, 6),
            "float32[b, t, 2]",
        ],
        {"hidden_size": 4},
        outputs=3,
        sizes=dict.fromkeys("sbt", (1, 2, 3)),
    ),
    contrib(
        "LinearAttention",
        ["float32[b, s, 16]", "float32[b, s, 8]", "float32[b, s, 6]", "float32[m, 2, 4, 3]"],
        {**LINEAR, "q_num_heads": 4},
        outputs=2,
    ),
    contrib(
        "LinearAttention",
        ["float32[b, s, 4]", "float32[b, s, 4]", "float32[b, s, 6]"],
        {**LINEAR, "q_num_heads": 1},
        outputs=2,
    ),
    contrib("LinearAttentionGate", ["float32[b, s, 2]", ones(2), ones(2), "float32[b, s, 2]"], outputs=2),
    contrib(
        "CausalConvWithState",
        ["float32[b, 4, s]", ones(4, 1, 3), None, "float32[m, 4, k]"],
        {"dilation": 2},
        outputs=2,
    ),
    contrib("CausalConvWithState", ["float32[b, s, 2, 2]", ones(4, 1, 3)], {"channels_last": 1}, outputs=2),
    contrib(
        "VarlenCausalConvWithState",
        ["float32[t, 4]", ones(4, 1, 3), OFFSETS, None, "float32[b, 4, 2]", "int32[1]"],
        {"state_update_capacity": 2},
        outputs=3,
    ),
    contrib("GatedDeltaNet", DELTA, outputs=2),
    contrib(
        "GatedDeltaNet",
        [*DELTA, "float32[m, 4, 3, 4]", None, None, "int32[b]"],
        {"state_update_capacity": 2},
        outputs=3,
    ),
    contrib(
        "GatedDeltaNet",
        ["float32[t, 28]", None, None, OFFSETS, *PACKED_GATES, STATE, None, None, "int32[1]"],
        {"state_update_capacity": 2},
        outputs=3,
    ),
    contrib("GatedDeltaNet", ["float32[b, s, 28]", None, None, *DELTA[3:], "float32[b, 4, 3, 4]"], outputs=2),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_against_onnxruntime(case):
    hold(case)
