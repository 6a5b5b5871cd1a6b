"""Which of the three packages' names have a plain form. This imports none of those, nor torch."""

import functools

VERSIONS = {"flash_attn": "2.8.3", "xformers": "0.0.29"}  # whose behaviour the plain forms have

# For each module, the one of ours that has its names, and those. "Theirs=Ours" is one that differs.
# A star marks a name that needs a GPU, and so is patched where its package is installed.
_DEFINED = {
    "flash_attn.flash_attn_interface": (
        "flash",
        """*flash_attn_func *flash_attn_qkvpacked_func *flash_attn_kvpacked_func
        *flash_attn_varlen_func *flash_attn_varlen_qkvpacked_func *flash_attn_varlen_kvpacked_func
        *flash_attn_with_kvcache *flash_attn_unpadded_func *flash_attn_unpadded_qkvpacked_func
        *flash_attn_unpadded_kvpacked_func""",
    ),
    "flash_attn.bert_padding": (
        "padding",
        """index_first_axis index_put_first_axis pad_input unpad_input
        unpad_input_for_concatenated_sequences""",
    ),
    "flash_attn.layers.rotary": (
        "rotary",
        """*apply_rotary_emb *apply_rotary_emb_func=apply_rotary_emb *apply_rotary_emb_qkv_
        *apply_rotary_emb_kv_ apply_rotary_emb_torch rotate_half RotaryEmbedding""",
    ),
    "flash_attn.modules.mha": (
        "flash_layers",
        "*FlashSelfAttention *FlashCrossAttention SelfAttention CrossAttention MHA",
    ),
    "flash_attn.flash_attention": ("flash_layers", "*FlashAttention FlashMHA"),
    "flash_attn.ops.fused_dense": ("flash_layers", "FusedDense"),
    "flash_attn.ops.activations": ("flash_layers", "swiglu"),
    "flash_attn.losses.cross_entropy": ("flash_layers", "*CrossEntropyLoss"),
    "flash_attn.ops.layer_norm": (
        "norms",
        "*layer_norm *dropout_add_layer_norm DropoutAddLayerNorm",
    ),
    "flash_attn.ops.rms_norm": (
        "norms",
        "*rms_norm *dropout_add_rms_norm RMSNorm DropoutAddRMSNorm",
    ),
    "flash_attn.ops.triton.layer_norm": (
        "norms",
        "*layer_norm_fn *rms_norm_fn RMSNorm=TritonRMSNorm",
    ),
    "xformers.ops.fmha": (
        "xformers",
        """*memory_efficient_attention *memory_efficient_attention_forward
        MemoryEfficientAttentionCutlassOp=ANY_KERNEL
        MemoryEfficientAttentionFlashAttentionOp=ANY_KERNEL""",
    ),
    "xformers.ops.fmha.attn_bias": (
        "masks",
        """AttentionBias LowerTriangularMask LowerTriangularMaskWithTensorBias
        LowerTriangularFromBottomRightMask LowerTriangularFromBottomRightLocalAttentionMask
        LocalAttentionFromBottomRightMask BlockDiagonalMask BlockDiagonalCausalMask
        BlockDiagonalCausalFromBottomRightMask BlockDiagonalCausalLocalAttentionMask
        BlockDiagonalCausalLocalAttentionFromBottomRightMask BlockDiagonalPaddedKeysMask
        BlockDiagonalCausalWithOffsetPaddedKeysMask _SeqLenInfo _PaddedSeqLenInfo""",
    ),
    "xformers.ops.unbind": ("xformers", "unbind"),
    "xformers.ops.indexing": ("xformers", "*index_select_cat *scaled_index_add"),
    "xformers.ops.swiglu_op": ("xformers", "swiglu SwiGLU"),
    "xformers.ops.rmsnorm": (
        "norms",
        "*rms_norm=xformers_rms_norm *rms_norm_add RMSNorm=XformersRMSNorm",
    ),
    "apex.normalization.fused_layer_norm": (
        "norms",
        """*FusedLayerNorm *FusedRMSNorm *MixedFusedLayerNorm *MixedFusedRMSNorm *fused_layer_norm
        *fused_layer_norm_affine *fused_rms_norm *fused_rms_norm_affine""",
    ),
    "apex.optimizers.fused_adam": ("apex", "*FusedAdam"),
    "apex.optimizers.fused_lamb": ("apex", "*FusedLAMB"),
    "apex.optimizers.fused_sgd": ("apex", "*FusedSGD"),
    "apex.amp": ("apex", "initialize scale_loss master_params state_dict load_state_dict"),
}
# The packages that offer the names of other modules too.
_GATHERED = {
    "flash_attn": ["flash_attn.flash_attn_interface"],
    **{
        package: [module for module in _DEFINED if module.startswith(f"{package}.")]
        for package in ("xformers.ops", "xformers.ops.fmha", "apex.optimizers")
    },
    "apex.normalization": ["apex.normalization.fused_layer_norm"],
}

Key = tuple[str, str]  # a module and a name in it


@functools.cache
def plain_forms() -> dict[Key, str]:
    """For each name, in the module that defines it, ours: such as "norms.RMSNorm"."""
    rows = (
        (module, home, *word.lstrip("*").split("="))
        for module, (home, words) in _DEFINED.items()
        for word in words.split()
    )
    return {(module, names[0]): f"{home}.{names[-1]}" for module, home, *names in rows}


def needing_a_gpu() -> dict[str, list[str]]:
    """The starred names of each module."""
    return {
        module: [word[1:].partition("=")[0] for word in words.split() if word[0] == "*"]
        for module, (_, words) in _DEFINED.items()
    }


def is_covered_module(name: str) -> bool:
    return any(f"{module}.".startswith(f"{name}.") for module in _DEFINED)


def definition_of(module: str, name: str) -> Key | None:
    """Where a name that a module offers is defined, if it has a plain form."""
    keys = ((home, name) for home in (module, *_GATHERED.get(module, ())))
    return next((key for key in keys if key in plain_forms()), None)
