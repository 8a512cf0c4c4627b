"""Operators that have no kernel for the CPU, so that only onnxruntime's schemas can speak for them."""

import numpy as np
import pytest
from onnx import TensorProto
from support.oracle import Case, contrib, hold_without_kernel, ints, ones

X, HALF, Q, ONE = "float32[b, s, 8]", "float16[b, s, 32]", "int8[b, s, 8]", np.float32(1)
BLOB, HEADS, GROUPS = "uint8[5, 2, 8]", {"num_heads": 2}, {"num_heads": 4, "kv_num_heads": 2}
PACKED = {"K": 32, "N": 5, "block_size": 16}
IMAGE, KERNEL = "float32[n, h, w, 4]", "float32[6, 4, 3, 2]"
WINDOW = {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 2, 1]}
QUANTIZED = ["uint8[n, h, w, 4]", ONE, np.uint8(0), "uint8[4, 4, 3, 2]", *[ONE, np.uint8(0)] * 2]
OFFSETS = ["int32[b, s]", "int32[b + 1]"]
PAGES = [*["float16[k, 16, 2, 8]"] * 2, "int32[b + 1]", "int32[b]", "int32[b, m]"]
CACHE = "float16[b, 2, p, 8]"
NORMS = ["float32[4]", "float32[4]", "float32[b, 9, 2]", "float32[b, 9, 2]"]
TOKEN_INDEXER = {"policy_mode": "qsa", "compress_ratio": 2, "token_budget": 6}


def channels_last(name, inputs, attributes=None, opset=1, **keywords):
    return Case(name, inputs, attributes or {}, opset=opset, domain="com.ms.internal.nhwc", **keywords)


def orders(*names):
    return {f"order_{name}": 1 for name in names}


KERNELLESS = [
    contrib("BiasAdd", [X, ones(8), X]),
    contrib("BiasSoftmax", [X, ones(8)], {"is_inner_broadcast": 0}),
    contrib("BiasSplitGelu", [X, ones(8)]),
    contrib("SwiGLU", [X]),
    contrib("SwiGLU", [X, X]),
    contrib("BiasDropout", [X, ones(8)], outputs=2),
    contrib("BitmaskDropout", [X], outputs=2),
    contrib("BitmaskBiasDropout", [X, ones(8)], outputs=2),
    *[
        contrib(name, ["float32[b, s, 2]"] * 2, documented=["float32[b, s, 2]"])
        for name in ("ComplexMul", "ComplexMulConj")
    ],
    contrib("Rfft", [X], documented=["float32[b, s, 5, 2]"]),
    contrib("Irfft", ["float32[b, 5, 2]"], {"signal_ndim": 1}, documented=["float32[b, 8]"]),
    contrib("IsAllFinite", [X, X], documented=["bool[]"]),
    contrib("MulInteger", [Q, None, "int8[s, 1]"]),
    contrib(
        "ReduceSumInteger",
        [Q],
        {"axes": [1], "keepdims": 0},
        declared={0: "int32"},
        documented=["int32[b, 8]"],
    ),
    contrib("QLinearReduceMean", [Q, ONE, np.int8(0), ONE, np.int8(0)], {"axes": [1], "keepdims": 1}),
    contrib("QuantizeBFP", [X], {"bfp_type": 0}, outputs=3, data_decides=True),
    contrib(
        "DequantizeBFP", ["uint8[n]", ints(2, 3), ints(3, 1)], {"bfp_type": 0}, documented=["float32[2, 3]"]
    ),
    contrib("QuantizeWithOrder", [X, ONE], orders("input", "output")),
    contrib("DequantizeWithOrder", [Q, ONE], {"to": TensorProto.FLOAT16, **orders("input", "output")}),
    contrib("QOrderedGelu", [Q, ONE, ONE]),
    contrib("QOrderedLayerNormalization", [Q, ONE, ones(8), ones(8), ONE]),
    contrib("QOrderedMatMul", [Q, ONE, "int8[8, n]", ONE, ONE], orders("A", "B", "Y")),
    contrib(
        "QOrderedAttention",
        [Q, *[ONE] * 4, *["int8[8, 8]"] * 3, *[ONE] * 3, *[ones(8)] * 3, None, None, ONE],
        HEADS | orders("input", "weight", "output"),
    ),
    contrib(
        "QOrderedLongformerAttention",
        [
            Q,
            ONE,
            "int8[8, 24]",
            ONE,
            ones(24),
            ONE,
            ONE,
            "float16[b, s]",
            "int8[8, 24]",
            ONE,
            ones(24),
            ONE,
            "int32[b, s]",
            ONE,
        ],
        {**HEADS, "window": 2, **orders("input", "weight", "global_weight", "output")},
    ),
    contrib("GroupNorm", [IMAGE, ones(4), ones(4)], {"groups": 2, "activation": 0}),
    contrib(
        "SkipGroupNorm", [IMAGE, ones(4), ones(4), "float32[n, 4]"], {"groups": 2, "activation": 0}, outputs=2
    ),
    contrib(
        "RMSNormRotary",
        ["float16[b, s, 2, 8]", ones(4), "int64[b, s]", ones(9, 2), ones(9, 2)],
        {"rotary_embedding_dim": 4, "input_width": 4, "flatten_batch": 1},
        outputs=2,
    ),
    contrib("FusedMatMulActivation", [X, "float32[n, 8]"], {"transB": 1, "activation": "Relu"}),
    contrib("GemmFastGelu", [X, "float32[8, n]"]),
    contrib("GemmFloat8", ["float16[k, m]", "float16[k, n]"], {"transA": 1}),
    contrib("MatMulPacked", [HALF, "uint8[5, 34]"], {"K": 32, "N": 5, "packed_type": 8}),
    contrib("MatMulBlockQuantizedFp4Weight", [HALF, "uint8[5, 16]", "uint8[5, 2]", ONE]),
    contrib("MatMulBlockQuantizedFp8Weight", [HALF, "float8_e4m3fn[5, 32]", ones(5, 1)]),
    contrib(
        "MatMulNBitsQLoRA",
        [HALF, BLOB, "float16[5, 2]", "uint8[3, 1, 32]", "float16[3, 1]", "uint8[5, 1, 32]", "float16[5, 1]"],
        PACKED,
    ),
    contrib(
        "MatMulNBitsMlp",
        [HALF, HALF, "float16[32]", *[BLOB, "float16[5, 2]", None] * 2],
        {**PACKED, "activation": "silu"},
        outputs=2,
    ),
    contrib(
        "MatMulNBitsQkv",
        [HALF, HALF, "float16[32]", *[BLOB, "float16[5, 2]", None] * 3],
        {"K": 32, "Nq": 5, "Nkv": 3, "block_size": 16},
        outputs=4,
    ),
    contrib(
        "MoEPacked",
        [HALF, "float16[b*s, 2]", *["uint8[2, 32, 34]"] * 3],
        {"gate_type": 8, "up_type": 8, "down_type": 8},
    ),
    contrib("RouterGateUpProj", [HALF, "float16[32, 11]"], {"router_size": 3}, outputs=2),
    contrib(
        "HyperConnectionLowRankMix",
        [HALF, "float16[32]", "float16[32, 8]", "float16[8, 32]", "float16[32, 4]"],
        {"num_branches": 4},
        outputs=3,
    ),
    contrib("TorchEmbedding", ["float32[9, 4]", "int64[b, s]"]),
    contrib(
        "LongformerAttention",
        [X, ones(8, 24), ones(24), "float32[b, s]", ones(8, 24), ones(24), "int32[b, s]"],
        {**HEADS, "window": 2},
    ),
    contrib(
        "DecoderAttention",
        [X, X, ones(8, 8), ones(8, 16), ones(24), None, *["float32[s, 2, p, 4]"] * 2, *["bool[1]"] * 4],
        HEADS,
        outputs=3,
        data_decides=True,
    ),
    contrib(
        "DecoderMaskedSelfAttention",
        ["float32[b, 1, 8]", ones(8, 24), ones(24), None, "float32[2, b, 2, p, 4]", None, "int32[1]"],
        {**HEADS, "past_present_share_buffer": 1},
        outputs=2,
    ),
    contrib("RemovePadding", [X, "int32[b]"], outputs=4, data_decides=True),
    contrib("RestorePadding", ["float32[t, 8]", OFFSETS[0]]),
    contrib(
        "PackedAttention",
        ["float32[t, 8]", ones(8, 22), ones(22), *OFFSETS],
        {**HEADS, "qkv_hidden_sizes": [8, 8, 6]},
    ),
    contrib(
        "PackedMultiHeadAttention", ["float32[t, 8]", "float32[t, 8]", "float32[t, 6]", None, *OFFSETS], HEADS
    ),
    contrib("PackedMultiHeadAttention", ["float32[t, 2, 3, 4]", None, None, None, *OFFSETS], HEADS),
    contrib("PagedAttention", ["float16[t, 64]", None, None, *PAGES], GROUPS, outputs=3),
    contrib(
        "PagedAttention",
        ["float16[t, 32]", "float16[t, 8]", None, "float16[k, 16, 1, 8]", None, *PAGES[2:]],
        {"num_heads": 4, "kv_num_heads": 1, "kv_cache_layout": "LATENT", "v_head_size": 6},
    ),
    contrib(
        "SparsePagedAttention",
        ["float16[t, 64]", None, None, *PAGES, None, "int32[t, 4]", "int32[t]"],
        GROUPS,
        outputs=3,
    ),
    contrib(
        "DynamicSparseAttention",
        [
            "float16[b, s, 64]",
            None,
            None,
            CACHE,
            CACHE,
            None,
            None,
            "int32[b*s, 4]",
            "int32[b*s]",
            "int32[b]",
            "int32[]",
        ],
        GROUPS,
        outputs=3,
    ),
    contrib(
        "SparseAttentionIndexer",
        [X, "float32[b, s, 4]", *NORMS, None, "float32[b, p, 4]"],
        TOKEN_INDEXER,
        outputs=2,
    ),
    contrib(
        "SparseAttentionIndexer",
        [
            X,
            X,
            *NORMS,
            None,
            "float32[b, p, 4]",
            X,
            ones(5, 8),
            "float32[b, s, 2]",
            "int64[b, s]",
            None,
            "float32[2, b, 7, 8]",
        ],
        {"policy_mode": "csa", "compress_ratio": 5, "index_topk": 3},
        outputs=3,
        data_decides=True,
    ),
    contrib(
        "PackedSparseAttentionIndexer",
        [
            "float32[t, 8]",
            "float32[t, 4]",
            *NORMS,
            "int32[b + 1]",
            "int32[b]",
            *[None] * 4,
            "float32[b, 9, 4]",
            "float32[b, 3, 4]",
            None,
            "int32[b, 2]",
        ],
        {**TOKEN_INDEXER, "state_capacity": 9},
        outputs=6,
        omitted=(4,),
    ),
    contrib(
        "PackedSparseAttentionIndexerMerge",
        ["int32[r, 4]", "int32[r]", *["int32[n]"] * 3],
        {"max_output_entries": 7, "policy_mode": "append_range"},
        outputs=3,
    ),
    contrib("GemmaRotaryEmbedding", [X, *[CACHE] * 4], outputs=2),
    contrib("RelativePositionBias", [ones(9, 2), np.int64(3), np.int64(3)], {"max_distance": 8}),
    contrib(
        "GatedRelativePositionBias",
        [X, ones(8), "float32[1, 2, s, s]", ones(4, 6), ones(6), ones(1, 2, 1, 1)],
        HEADS,
    ),
    contrib("ConvStateReplay", ["float32[n]", "float32[m]", "float32[k]", "int64[8]"]),
    contrib("GatedDeltaNetStateReplay", ["float32[n]", "float32[m]", "float32[k]", "int64[11]"]),
    contrib(
        "Mamba2Verify",
        [
            "bfloat16[r, 514]",
            "bfloat16[k, 384, 3]",
            "float32[k, 2, 128, 64]",
            "bfloat16[384, 4]",
            "bfloat16[384]",
            *[ones(2)] * 3,
            ones(128),
            "int32[1]",
        ],
        {"heads": 2, "n_groups": 1},
        outputs=5,
    ),
    contrib(
        "SpeculativePrefixCommit",
        ["int64[b, r]", "int64[b, r]", "int32[b]", "int64[b, 16]", *["int64[b]"] * 3],
        outputs=3,
    ),
    Case(
        "EfficientNMS_TRT",
        ["float32[b, k, 4]", "float32[b, k, c]"],
        {
            "max_output_boxes": 5,
            "plugin_version": "1",
            "score_threshold": 0.5,
            "iou_threshold": 0.5,
            **dict.fromkeys(("score_activation", "box_coding", "background_class"), 0),
        },
        outputs=4,
    ),
    *[
        Case(
            name,
            ["float32[b, k, 4]", *["float32[b, c, h, w]"] * 4],
            {"pooled_size": 7, "plugin_version": "1", **more},
        )
        for name, more in (
            ("PyramidROIAlign_TRT", {}),
            ("MultilevelCropAndResize_TRT", {"image_size": [8, 8]}),
        )
    ],
    Case("DisentangledAttention_TRT", [X] * 3, {"factor": 1.0, "span": 4}),
    contrib("NhwcConv", [IMAGE, "float32[6, 3, 2, 4]"], WINDOW),
    contrib("NhwcFusedConv", ["float16[n, h, w, 4]", "float16[6, 4, 3, 2]"], WINDOW),
    channels_last("Conv", [IMAGE, KERNEL], WINDOW, 11),
    channels_last("ConvTranspose", [IMAGE, "float32[4, 6, 3, 2]"], WINDOW, 11),
    channels_last("QLinearConv", QUANTIZED, WINDOW, 10),
    channels_last(
        "QLinearConvTranspose", QUANTIZED, {"strides": [2, 1]}, documented=["uint8[n, 2*h + 1, w + 1, 4]"]
    ),
    channels_last("QLinearAveragePool", [*QUANTIZED[:3], *QUANTIZED[-2:]], WINDOW),
    *[channels_last(name, [IMAGE], WINDOW, 19) for name in ("AveragePool", "LpPool", "MaxPool")],
    channels_last("MaxUnpool", [IMAGE, "int64[n, 4, h, w]"], WINDOW, 11),
    *[
        channels_last(name, [IMAGE], opset=2)
        for name in ("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
    ],
    *[channels_last(name, [IMAGE], {"blocksize": 2}, 13) for name in ("DepthToSpace", "SpaceToDepth")],
    channels_last("BatchNormalization", [IMAGE, *[ones(4)] * 4], opset=15),
    channels_last("InstanceNormalization", [IMAGE, ones(4), ones(4)], opset=6),
    channels_last("LRN", [IMAGE], {"size": 3}, 13),
    channels_last("GridSample", [IMAGE, "float32[n, y, x, 2]"], opset=16),
    channels_last("Resize", [IMAGE, None, np.float32([1, 2, 3, 1])], opset=18),
]


@pytest.mark.parametrize("case", KERNELLESS, ids=str)
def test_against_the_schema(case):
    hold_without_kernel(case)
