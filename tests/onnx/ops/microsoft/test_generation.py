import numpy as np
import onnx
import pytest
from support.oracle import Fed, contrib, filled, hold

DECODER = onnx.parser.parse_graph("""
decoder (
    int32[b, s] input_ids, int32[b, s] position_ids, int32[b, t] attention_mask, float[2, b, 2, p, 4] past_0
) => (float[b, s, 8] logits, float[2, b, 2, t, 4] present_0)
<int64[1] last = {2}, int64[3] wide = {1, 1, 8}, int64[5] by_head = {1, 0, 0, 2, 4}, int64[1] first = {0},
 int64[5] twice = {2, 1, 1, 1, 1}>
{
    ids = Cast<to = 1>(input_ids)
    column = Unsqueeze(ids, last)
    logits = Expand(column, wide)
    stacked = Unsqueeze(logits, first)
    split = Reshape(stacked, by_head)
    heads = Transpose<perm = [0, 1, 3, 2, 4]>(split)
    both = Tile(heads, twice)
    present_0 = Concat<axis = 3>(past_0, both)
}""")
ENCODER = onnx.parser.parse_graph("""
encoder (float[b, 8, f] encoder_input_ids, int32[b, s] decoder_input_ids) => (
    float[b, s, 8] logits, float[b, f, 8] encoder_hidden_states,
    float[b, 2, s, 4] present_key_self_0, float[b, 2, s, 4] present_value_self_0,
    float[b, 2, s, 4] present_key_cross_0, float[b, 2, s, 4] present_value_cross_0
) <int64[1] last = {2}, int64[3] wide = {1, 1, 8}, int64[4] by_head = {0, 0, 2, 4}>
{
    ids = Cast<to = 1>(decoder_input_ids)
    column = Unsqueeze(ids, last)
    logits = Expand(column, wide)
    encoder_hidden_states = Transpose<perm = [0, 2, 1]>(encoder_input_ids)
    split = Reshape(logits, by_head)
    present_key_self_0 = Transpose<perm = [0, 2, 1, 3]>(split)
    present_value_self_0 = Identity(present_key_self_0)
    present_key_cross_0 = Identity(present_key_self_0)
    present_value_cross_0 = Identity(present_key_self_0)
}""")
CROSS_DECODER = onnx.parser.parse_graph("""
decoder (
    int32[b, 1] input_ids, float[b, 2, p, 4] past_key_self_0, float[b, 2, p, 4] past_value_self_0,
    float[b, 2, c, 4] past_key_cross_0, float[b, 2, c, 4] past_value_cross_0
) => (float[b, 1, 8] logits, float[b, 2, p, 4] present_key_self_0, float[b, 2, p, 4] present_value_self_0)
<int64[1] last = {2}, int64[3] wide = {1, 1, 8}>
{
    ids = Cast<to = 1>(input_ids)
    column = Unsqueeze(ids, last)
    logits = Expand(column, wide)
    present_key_self_0 = Identity(past_key_self_0)
    present_value_self_0 = Identity(past_value_self_0)
}""")
SEARCH = {"decoder": DECODER, "eos_token_id": 7, "pad_token_id": 7}
PROMPT, LENGTH, PENALTY = Fed("int32[n, k]", 1), np.int32([9]), np.float32([1])
BEAMS = [PROMPT, LENGTH, np.int32([1]), np.int32([3]), np.int32([2]), PENALTY, PENALTY]
SIZES = filled("nk")

CASES = [
    contrib("GreedySearch", [PROMPT, LENGTH], SEARCH, sizes=SIZES),
    contrib("GreedySearch", [PROMPT, Fed("int32[1]", 9)], SEARCH, sizes=SIZES, data_decides=True),
    contrib("Sampling", [PROMPT, LENGTH], SEARCH, sizes=SIZES),
    contrib("BeamSearch", BEAMS, SEARCH, outputs=2, sizes=SIZES),
    contrib("BeamSearch", BEAMS, {**SEARCH, "vocab_size": 8}, outputs=3, sizes=SIZES),
    contrib(
        "WhisperBeamSearch",
        ["float32[n, 8, k]", *BEAMS[1:]],
        {
            **SEARCH,
            "encoder": ENCODER,
            "decoder": CROSS_DECODER,
            "decoder_start_token_id": 1,
            "model_type": 2,
        },
        outputs=3,
        sizes=SIZES,
        data_decides=True,
    ),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_against_onnxruntime(case):
    hold(case)
