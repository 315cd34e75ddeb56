"""Rows of the library's test tables that between them run every kernel, and the kernels that wait.

A row is counted from 0 in its test's table, at the case's commit. That is main, but where
main's kernel or test doesn't run as Python.
"""

from collections.abc import Mapping
from typing import Any

from ..peers import LIBRARY_2_29
from .case import Case

WAITING = {
    "collectives": (
        "allgather_compute_matmul",
        "allgather_sb2sb",
        "allgather_sb2sb_tiled",
        "fine_grained_allgather",
    ),
    "MX": (
        "blockwise_mm_shard_intermediate_mx",
        "blockwise_mm_shard_intermediate_mx_hybrid",
        "bwmm_shard_on_block_mx",
        "down_projection_mx",
        "down_projection_mx_shard_H",
        "gate_up_projection_mx_shard_I",
        "load_broadcast_down_weight_scale_bias",
        "load_gate_up_weight_scale_bias",
        "mlp_tkg_mx",
        "mxfp_load_performance_wrapper",
        "rmsnorm_mx_quantize_tkg",
    ),
}
"""By what the simulator lacks for them."""


def _cases(kernels: str, test: str, rows: Mapping[str, int], **options: Any) -> list[Case]:
    """A case for each labelled row. `kernels` are the names of those that it runs."""
    return [
        Case(tuple(kernels.split()), label, test, row, **options) for label, row in rows.items()
    ]


_MASKS = "core/attention/test_gen_mask_tkg"
_ATTENTION_BLOCK = "experimental/transformer/test_attention_block_tkg:test_attn_blk_megakernel"
_ATTENTION = [
    *_cases(
        "attention_cte",
        "core/attention/test_attention_cte:test_attention_cte_no_cp_unit",
        {"causal": 15, "float16": 14},
    ),
    *_cases(
        "attention_cte",
        "core/attention/test_attention_cte:test_attention_cte_cp_apc_klr_unit",
        {"context parallel with a prefix": 1},
    ),
    *_cases(
        "attention_bwd",
        "core/attention/test_attention_bwd:test_attention_bwd_fast",
        {"causal": 0, "float32": 6},
        sizes={"seq_len": 512},
    ),
    *_cases("attention_tkg", "core/attention/test_attention_tkg:test_attn_tkg_fast", {"flat": 1}),
    *_cases(
        "gen_mask_tkg", f"{_MASKS}:test_swa_mask_generation", {"window": 0}, commit=LIBRARY_2_29
    ),
    *_cases("gen_mask_tkg_hbm", f"{_MASKS}:test_block_kv", {"paged": 5}),
    *_cases(
        "attention_block_tkg",
        _ATTENTION_BLOCK,
        {"one sequence": 13, "one head": 5, "eight heads": 9, "batch of 8": 14, "batch of 4": 23},
    ),
    # One core appends to the cache while the other reads it, with the new slot masked.
    *_cases("attention_block_tkg", _ATTENTION_BLOCK, {"racing": 22}, tolerated=("race",)),
    *_cases(
        "transformer_tkg",
        "experimental/transformer/test_transformer_tkg:test_transformer_tkg",
        {"one device": 0},
        sizes={"tp": 1, "q_heads": 2, "H": 512, "I": 256},
        arguments={"replica_groups": None},
        commit=LIBRARY_2_29,
    ),
]

_PREFILL_MLP = "core/mlp/test_mlp_cte:test_mlp_cte_unit"
_MLP = [
    *_cases(
        "mlp_cte mlp",
        _PREFILL_MLP,
        {"RMS norm": 1, "biases": 125, "no gate": 53, "layer norm": 73},
        commit=LIBRARY_2_29,
    ),
    *_cases(
        "mlp_cte mlp",
        _PREFILL_MLP,
        {"fp8 by row": 133, "static fp8": 141},
        sizes={"seqlen": 256, "hidden": 1024, "intermediate": 512},
        commit=LIBRARY_2_29,
    ),
    *_cases(
        "mlp_tkg mlp",
        "core/mlp/test_mlp_tkg:test_mlp_tkg_unit",
        {
            "RMS norm": 11,
            "one core": 35,
            "residual": 27,
            "no column tiling": 37,
            "fp8 by row": 142,
            "static fp8": 184,
            "fp8 without column tiling": 79,
            "fp8 with biases": 87,
        },
        commit=LIBRARY_2_29,
    ),
]

_PREFILL_MOE = "core/moe/moe_cte/test_moe_cte:test_moe_blockwise_mm_kernel_lnc2"
_FEW_EXPERTS = {"expert": 4, "top_k": 2, "block_size": 256}
_SMALL_MOE = {"hidden": 512, "tokens": 256, "intermediate": 512} | _FEW_EXPERTS
_MOE_BACKWARD = (
    "experimental/moe/test_bwmm_bwd:test_moe_blockwise_mm_bwd_shardH_affinityH_dropless_lnc2"
)
_SMALL_BACKWARD = {"hidden": 256, "tokens": 512, "intermediate": 128, "block_size": 256}
_MOE_BLOCK = "core/moe_block/test_moe_block_tkg:test_moe_block_kernel_unit"
_MOE = [
    *_cases(
        "blockwise_mm_baseline_shard_intermediate",
        _PREFILL_MOE,
        {"biases": 0, "skipped padding": 7, "training": 26, "fp8": 9},
        sizes=_SMALL_MOE,
    ),
    *_cases(
        "blockwise_mm_baseline_shard_intermediate_hybrid",
        _PREFILL_MOE,
        {"run-time loop": 41},
        sizes=_SMALL_MOE,
    ),
    *_cases(
        "blockwise_mm_shard_intermediate_dropping",
        _PREFILL_MOE,
        {"training": 46, "affinities on the inner axis": 43},
        sizes={"hidden": 512, "tokens": 1024, "intermediate": 256},
    ),
    *_cases(
        "bwmm_shard_on_block",
        _PREFILL_MOE,
        {"clamped": 17, "skipped weights": 18},
        sizes=_SMALL_MOE,
    ),
    *_cases(
        "moe_cte",
        "core/moe/moe_cte/test_moe_cte_unified:test_moe_cte_unified",
        {"by block": 2, "run-time loop": 0},
        sizes={"hid": 512, "tok": 256, "exp": 4, "k": 2, "int": 512, "bs": 256},
    ),
    *_cases(
        "blockwise_mm_baseline_shard_hidden",
        "experimental/moe/test_bwmm_shard_on_H:test_moe_blockwise_mm_shard_h_lnc2",
        {"scaled first": 11, "skipped weights": 8, "training": 26, "four experts a token": 3},
        sizes={"tok": 256, "hid": 1024, "int": 128, "exp": 4, "bs": 128},
    ),
    *_cases(
        "blockwise_mm_bwd",
        _MOE_BACKWARD,
        {"two experts": 11, "biases": 7},
        sizes=_SMALL_BACKWARD,
    ),
    *_cases(
        "moe_tkg",
        "core/moe/moe_tkg/test_moe_tkg:test_moe_tkg_bfloat16",
        {"chosen experts": 27, "fp8": 46, "all experts": 16, "all experts in fp8": 43},
    ),
    *_cases("moe_tkg", "core/moe/moe_tkg/test_moe_tkg:test_moe_tkg_sbuf_io", {"in SBUF": 0}),
    *_cases("moe_block_tkg", _MOE_BLOCK, {"all experts": 20}),
    *_cases(
        "moe_block_tkg",
        _MOE_BLOCK,
        {"chosen experts": 14, "fp8": 19},
        sizes={"num_global_experts": 8, "num_local_experts": 8, "hidden": 512},
    ),
    *_cases(
        "router_topk",
        "core/router_topk/test_router_topk:test_router_topk",
        {"softmax": 480, "scattered": 504, "sharded": 516, "from SBUF": 300},
    ),
    *_cases(
        "find_nonzero_indices",
        "core/subkernels/test_find_nonzero_indices:test_find_nonzero_indices_with_col_start_fast",
        {"some experts": 1},
    ),
    *_cases(
        "find_nonzero_indices_with_count",
        "experimental/benchmark/test_find_nonzero_indices_with_count:test_find_nonzero_indices_unit",
        {"5 of 32": 14},
    ),
    *_cases(
        "indexed_flatten",
        "core/subkernels/test_indexed_flatten:test_indexed_flatten_fast",
        {"two experts": 1},
    ),
    *_cases(
        "topk_reduce",
        "experimental/subkernels/test_topk_reduce:test_topk_reduce",
        {"two cores": 1},
        commit=LIBRARY_2_29,
    ),
]

_PREFILL_QKV = "core/qkv/test_qkv_cte:test_qkv_cte"
_PREFILL_OUTPUT = "core/output_projection/test_output_proj_cte:test_output_proj_cte"
_PROJECTIONS = [
    *_cases("qkv_cte qkv", f"{_PREFILL_QKV}_accuracy_unit", {"RMS norm": 7, "float32": 2}),
    *_cases("qkv_cte qkv", f"{_PREFILL_QKV}_fused_rope_unit", {"RoPE": 8, "DMA transpose": 3}),
    *_cases("qkv_cte qkv", f"{_PREFILL_QKV}_static_quantization", {"static fp8": 0}),
    *_cases("qkv_cte qkv", f"{_PREFILL_QKV}_block_kv_cache", {"paged fp8 cache": 0}),
    *_cases(
        "qkv_tkg",
        "core/qkv/test_qkv_tkg:test_qkv_tkg_accuracy_unit",
        {"no norm": 7, "layer norm": 9, "residual": 2, "static fp8": 20},
        commit=LIBRARY_2_29,
    ),
    *_cases("output_projection_cte", f"{_PREFILL_OUTPUT}_bf16_unit", {"small heads": 5}),
    *_cases("output_projection_cte", f"{_PREFILL_OUTPUT}_static_fp8_unit", {"static fp8": 5}),
    *_cases(
        "output_projection_tkg",
        "core/output_projection/test_output_proj_tkg:test_output_proj_tkg_unit",
        {"transposed": 1, "plain": 2, "static fp8": 25},
    ),
]

_LOSS = "experimental/loss/test_cross_entropy"
_ROWS = [
    *_cases(
        "rmsnorm_tkg",
        "core/subkernels/test_rmsnorm_tkg:test_rmsnorm_tkg_unit",
        {"sharded": 24, "transposed": 19},
    ),
    *_cases(
        "layernorm_tkg",
        "core/subkernels/test_layernorm_tkg:test_layernorm_tkg_unit",
        {"sharded": 16},
    ),
    *_cases(
        "rmsnorm_quant_kernel",
        "core/rmsnorm/test_rmsnorm_quant:test_rmsnorm_quant_lnc_unit",
        {"by row": 2, "no norm": 0},
    ),
    *_cases("RoPE", "core/embeddings/test_rope:test_rope_manual", {"interleaved": 17, "halves": 3}),
    *_cases("rope_hf", "core/embeddings/test_rope_hf:test_rope_hf_lnc", {"two cores": 7}),
    *_cases("cumsum", "core/cumsum/test_cumsum:test_cumsum_fast", {"bfloat16": 1, "one row": 0}),
    *_cases("cascaded_max", "core/max/test_cascaded_max:test_cascaded_max_unit", {"one row": 9}),
    *_cases("rotational_topk", "core/topk/test_topk:test_topk_unit", {"top 60": 24, "top 7": 23}),
    *(
        case
        for way in ("forward", "backward")
        for label, sizes in (("one token", {}), ("5 tokens", {"T": 5, "PB": 2, "CS": 8192}))
        for case in _cases(
            f"cross_entropy_{way}",
            f"{_LOSS}_{way}:test_switch_transformers_fast",
            {label: 1},
            sizes=sizes,
        )
    ),
]

_OTHERS = [
    *_cases(
        "conv1d",
        "experimental/conv/test_conv1d:test_conv1d_basic",
        {"bias and SiLU": 1, "sharded": 24, "bfloat16": 27},
    ),
    *_cases(
        "depthwise_conv1d_implicit_gemm",
        "experimental/conv/test_depthwise_conv1d:test_depthwise_conv1d_fast",
        {"16 channels": 0},
    ),
    *_cases(
        "dynamic_elementwise_add",
        "experimental/dynamic_shapes/test_dynamic_elementwise_add:test_dynamic_elementwise_add_fast",
        {"two tiles": 0},
        sizes={"m_dim": 256, "h_dim": 512},
    ),
    *_cases(
        "cross_partition_copy",
        "core/utils/test_cross_partition_copy:test_cross_partition_copy",
        {"four rows": 12},
    ),
    *_cases("tp_broadcast", "core/utils/test_tp_broadcast:test_tp_broadcast", {"selected": 1}),
]

CASES = (*_ATTENTION, *_MLP, *_MOE, *_PROJECTIONS, *_ROWS, *_OTHERS)

RACE = Case(("blockwise_mm_bwd",), "one expert", _MOE_BACKWARD, 5, sizes=_SMALL_BACKWARD)
"""Each core zeroes all the affinities' gradients, and nothing makes the other wait for that."""
