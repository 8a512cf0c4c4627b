"""The arithmetic of an operator: by its name, or failing that by its tags."""

from typing import Any, Final

from torch import Tag

from foreshape.analyses.cost.conventions import (
    FREE,
    IRREGULAR,
    Outputs,
    count_of,
    normalizing,
    per_input,
    per_output,
)
from foreshape.analyses.schedule import Flops
from foreshape.dims import product, total
from foreshape.torch.calls import AtenCall
from foreshape.torch.costs.names import family_of, table
from foreshape.torch.costs.products import PRODUCTS
from foreshape.types import Tensor


def _pooled(rank: int) -> Any:
    def flops(x: Tensor, kernel: Any, *_: Any, results: Outputs) -> Flops:
        sizes = kernel if type(kernel) is tuple else (kernel,)
        return Flops(other=count_of(results) * product(sizes if len(sizes) == rank else sizes * rank))

    return flops


def _for_each(*lists: Any) -> Flops:
    tensors = next(each for each in lists if type(each) is tuple)
    return Flops(other=total(each.count for each in tensors))


def _per_source(*arguments: Any) -> Flops:
    return per_input(*arguments[::-1])


def _dropped(x: Tensor, share: float, is_training: bool) -> Flops:
    return per_input(x) if is_training and share else FREE


_FLOPS: Final[dict[str, Any]] = table(
    {
        """empty empty_like new_empty zeros zeros_like new_zeros ones ones_like new_ones full new_full
        full_like scalar_tensor _efficientzerotensor empty_strided new_empty_strided empty_permuted eye arange
        linspace logspace clone contiguous lift_fresh_copy _lazy_clone _to_copy to type_as copy fill zero
        resize _local_scalar_dense item is_nonzero sym_size size sym_stride stride sym_numel numel
        sym_storage_offset is_same_size _assert_scalar _assert_async _assert_tensor_metadata
        sym_constrain_range_for_size reshape reshape_as ravel flatten _unsafe_view unsafe_split
        unsafe_split_with_sizes unsafe_chunk embedding index_select gather take take_along_dim scatter
        index_copy index_fill index _unsafe_index index_put _unsafe_index_put _index_put_impl masked_scatter
        masked_scatter_backward masked_select one_hot repeat_interleave cat concat concatenate stack vstack
        row_stack hstack repeat tile flip roll tril triu diag diag_embed meshgrid broadcast_tensors
        constant_pad_nd pad reflection_pad{n}d replication_pad{n}d pixel_shuffle pixel_unshuffle
        channel_shuffle im2col slice_scatter slice_backward select_scatter select_backward diagonal_scatter
        diagonal_backward as_strided_scatter max_unpool{n}d _pin_memory upsample_nearest{n}d
        _upsample_nearest_exact{n}d _pack_padded_sequence _pad_packed_sequence lift is_contiguous
        sym_is_contiguous sym_constrain_range _amp_update_scale""": FREE,
        """rsub subtract divide multiply floor_divide __and__ __or__ __xor__ arctan2 not_equal less less_equal
        greater greater_equal where masked_fill complex polar isclose absolute negative fix special_expit
        arccos arccosh arcsin arcsinh arctan arctanh hardswish log_sigmoid log_sigmoid_forward prelu
        _prelu_kernel glu outer ger cumsum cumprod cummax cummin logcumsumexp rand randn rand_like randn_like
        randint randint_like randperm uniform normal exponential bernoulli random poisson native_dropout
        upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d _upsample_bicubic2d_aa
        _upsample_bilinear2d_aa grid_sampler grid_sampler_{n}d affine_grid_generator glu_backward elu_backward
        hardshrink_backward hardsigmoid_backward hardswish_backward hardtanh_backward leaky_relu_backward
        mish_backward softplus_backward softshrink_backward log_sigmoid_backward _prelu_kernel_backward
        nll_loss_backward nll_loss2d_backward mse_loss_backward smooth_l1_loss_backward huber_loss_backward
        soft_margin_loss_backward binary_cross_entropy_backward true_divide diff linalg_cross special_ndtr
        cauchy geometric log_normal""": per_output,
        """sum nansum prod mean nanmean var std var_mean std_mean linalg_vector_norm norm logsumexp
        special_logsumexp count_nonzero max amax min amin aminmax argmax argmin all any _is_all_true equal
        trace nonzero argwhere nonzero_numpy bincount histc col2im unfold_backward embedding_dense_backward
        embedding_backward adaptive_max_pool{n}d adaptive_avg_pool{n}d _adaptive_avg_pool{n}d
        max_pool{n}d_with_indices_backward avg_pool{n}d_backward _adaptive_avg_pool{n}d_backward
        adaptive_max_pool{n}d_backward reflection_pad{n}d_backward replication_pad{n}d_backward
        upsample_nearest{n}d_backward _upsample_nearest_exact{n}d_backward upsample_linear1d_backward
        upsample_bilinear2d_backward upsample_trilinear3d_backward upsample_bicubic2d_backward
        _upsample_bicubic2d_aa_backward _upsample_bilinear2d_aa_backward grid_sampler_{n}d_backward mse_loss
        smooth_l1_loss huber_loss soft_margin_loss kl_div l1_loss binary_cross_entropy
        binary_cross_entropy_with_logits allclose norm_except_dim
        _amp_foreach_non_finite_check_and_unscale""": per_input,
        """scatter_add scatter_reduce index_add index_reduce nll_loss nll_loss2d nll_loss_nd nll_loss_forward
        nll_loss2d_forward""": _per_source,
        """softmax log_softmax special_softmax special_log_softmax _safe_softmax _softmax _log_softmax
        _softmax_backward_data _log_softmax_backward_data cross_entropy_loss native_layer_norm layer_norm
        native_layer_norm_backward rms_norm _fused_rms_norm _fused_rms_norm_backward native_group_norm
        group_norm native_group_norm_backward native_batch_norm _native_batch_norm_legit batch_norm
        instance_norm _native_batch_norm_legit_no_training _native_batch_norm_legit_functional
        native_batch_norm_backward _weight_norm _weight_norm_interface _weight_norm_interface_backward
        _batch_norm_no_update _batch_norm_with_update cosine_similarity""": normalizing,
        "dropout feature_dropout alpha_dropout feature_alpha_dropout": _dropped,
        """sort argsort topk kthvalue median nanmedian mode _unique2 unique_dim unique_consecutive multinomial
        bucketize searchsorted isin _pdist_forward _fft_r2c _fft_c2r _fft_c2c stft istft _embedding_bag
        _embedding_bag_forward_only embedding_bag _ctc_loss _unique ctc_loss _ctc_loss_backward
        _embedding_bag_backward""": IRREGULAR,
        **{f"max_pool{n}d max_pool{n}d_with_indices avg_pool{n}d": _pooled(n) for n in (1, 2, 3)},
    }
)


def flops_of(call: AtenCall) -> Any:
    family, tags = family_of(call.name), call.overload.tags
    found = PRODUCTS.get(family, _FLOPS.get(family))
    if call.name.startswith(("aten::_foreach_", "aten::_fused_ada", "aten::_fused_sgd")):
        return found if found is FREE else _for_each
    if found is not None or not family:
        return found
    if Tag.pointwise in tags:
        return per_output
    if Tag.reduction in tags:
        return per_input
    is_view = not call.signature.aliasing.written and any(
        i is not None for i in call.signature.aliasing.outputs
    )
    return FREE if is_view or Tag.view_copy in tags or Tag.inplace_view in tags else None
