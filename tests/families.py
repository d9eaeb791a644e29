"""Every family of text models that transformers can build tiny, and batches padded in every way."""

import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCABULARY, PAD, BOS, EOS = 120, 1, 0, 2
_LAYERS = 4
# The value of each setting whose name is one of these.
_SIZES = {
    32: "hidden_size d_model n_embd n_embed dim emb_dim embed_dim embedding_size embedding_dim "
    "word_embed_proj_dim true_hidden_size intra_bottleneck_size pooler_hidden_size lru_width "
    "input_embedding_size output_embedding_size attention_hidden_size entity_emb_size",
    48: "intermediate_size ffn_dim d_ff dff n_inner d_inner hidden_dim ffn_hidden_size dim_ff "
    "encoder_ffn_dim decoder_ffn_dim intermediate_size_mlp dense_intermediate_size "
    "prefix_dense_intermediate_size first_dense_intermediate_size",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank "
    "head_dim d_kv d_head dim_head v_head_dim qk_head_dim global_head_dim kv_channels "
    "mamba_d_head linear_key_head_dim linear_value_head_dim mamba_head_dim swa_head_dim "
    "entity_vocab_size mamba_chunk_size chunk_size linear_head_dim o_lora_rank",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input laurel_rank "
    "mamba_d_state state_size ssm_state_size attention_window",
    2: "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads "
    "decoder_attention_heads num_key_value_heads num_kv_heads num_experts_per_tok moe_topk moe_k "
    "top_k_experts linear_num_key_heads linear_num_value_heads zero_expert_num "
    "num_encoder_attention_heads num_decoder_attention_heads",
    1: "n_group topk_group first_k_dense_replace mamba_n_groups n_groups",
    _LAYERS: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers "
    "num_decoder_layers num_encoder_layers num_experts num_local_experts n_routed_experts "
    "moe_num_experts mamba_n_heads mamba_num_heads",
    # Narrower than the long batches, and wider than the check's rows.
    12: "sliding_window local_attention attention_chunk_size window_size",
    64: "mamba_d_ssm",
    0: "num_kv_shared_layers",
    VOCABULARY: "vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size "
    "decoder_vocab_size",
}
_SETTINGS = {name: size for size, names in _SIZES.items() for name in names.split()}
# Large weights let a wrong position or a wrong neighbour show.
_SETTINGS |= dict.fromkeys(["initializer_range", "init_std"], 0.15)
_NEVER_NONE = ("num_key_value_heads", "head_dim", "vocab_size")
_IDS = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS, "pad_index": PAD}
_IDS |= {"decoder_start_token_id": BOS, "default_language": "en_XX"}
_SPECIAL = {
    "codegen": {"n_head": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "mamba2": {"num_heads": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1]},
    "falcon_h1": {"mamba_d_head": 16},
    "esm": {"position_embedding_type": "rotary", "mask_token_id": 3},
    "roc_bert": {"pronunciation_vocab_size": 8, "shape_vocab_size": 8},
    "dots1": {"n_shared_experts": 1},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"], "local_attn_chunk_length": 2},
    **{
        family: {"decoder_start_token_id": BOS}
        for family in ("t5", "longt5", "switch_transformers")
    },
    "gemma3n_text": {
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "gemma4_text": {
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
}

HEADS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "classes": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "tags": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    "choices": modeling_auto.MODEL_FOR_MULTIPLE_CHOICE_MAPPING_NAMES,
}


def _shrunk(kind, **changes):
    default, options = kind(), {}
    for name, value in vars(default).items():
        if isinstance(value, transformers.PretrainedConfig):
            options[name] = _shrunk(type(value))
        elif name in _IDS:
            options[name] = _IDS[name]
        elif name in _SETTINGS and isinstance(value, list):
            options[name] = [_SETTINGS[name]] * _LAYERS
        elif name in _SETTINGS and (value or "expert" in name or name in _NEVER_NONE):
            options[name] = _SETTINGS[name]
        elif isinstance(value, list) and len(value) == getattr(default, "num_hidden_layers", 0):
            # One value for each layer. Every kind of layer is kept.
            kinds = list(dict.fromkeys(map(str, value)))
            firsts = [next(one for one in value if str(one) == name) for name in kinds]
            options[name] = (firsts * _LAYERS)[:_LAYERS]
        elif type(value) is float and ("drop" in name or "jitter" in name):
            options[name] = 0.0
    if "qk_rope_head_dim" in options and "head_dim" in options:
        options["head_dim"] = options["qk_rope_head_dim"]
    if "mamba_d_head" in options:
        options["mamba_n_heads"] = options["hidden_size"] * default.mamba_expand // 16
    return kind(**options | changes)


def build(head, family, **changes):
    """In training mode, without dropout. Raises if the family can't be made tiny in this way."""
    kind = getattr(transformers, HEADS[head][family])
    with warnings.catch_warnings(action="ignore"):
        config = _shrunk(kind.config_class, **_SPECIAL.get(family, {}) | changes)
        if head == "causal" and hasattr(config, "is_decoder"):
            config.is_decoder = True
        with torch.device("meta"):
            assert kind(config).num_parameters() < 5_000_000
        transformers.set_seed(0)
        model = kind(config).train()
    for weight in model.parameters():
        # A gate or a scale that starts at zero would hide its branch.
        if weight.is_floating_point() and not weight.any():
            weight.data.normal_(std=0.1)
    for part in model.modules():
        # Gemma 3n's own gradient is NaN at a vector of zeros.
        if isinstance(part, torch.nn.Embedding) and part.padding_idx is not None:
            part.weight.data[part.padding_idx].normal_(std=0.1)
    return model


# The row's length, and the padding before it, as shares of the width.
_ROWS = {
    "right": [(1, 0), (0.5, 0), (0.3, 0), (0.7, 0)],
    "left": [(1, 0), (0.5, 0.5), (0.3, 0.7), (0.7, 0.3)],
    "both": [(0.8, 0.1), (0.5, 0.2), (0.3, 0), (0.6, 0.3)],
    "none": [(1, 0)] * 4,
}
PADDINGS = ("right", "left", "both", "holes", "none")


def batch_of(head, padding, width, labels_first=False):
    """Four rows that begin alike. With `labels_first`, a label may be predicted from padding."""
    generator = torch.Generator().manual_seed(width)
    ids = torch.full((4, width), PAD)
    labels = torch.full((4, width), -100)
    prefix = torch.randint(10, 100, (width // 4,), generator=generator)
    for row, (length, start) in enumerate(_ROWS.get(padding, _ROWS["right"])):
        start = round(start * width)
        end = min(start + round(length * width), width)
        ids[row, start:end] = torch.randint(10, 100, (end - start,), generator=generator)
        ids[row, start : start + len(prefix)], ids[row, end - 1] = prefix, EOS
        if padding == "holes" and end - start > len(prefix) + 5:
            ids[row, len(prefix) + 1 : len(prefix) + 2 + row] = PAD
    mask = ids != PAD
    is_labelled = mask if labels_first else mask & mask.roll(1, 1) & (torch.arange(width) % 3 > 0)
    labels[is_labelled] = ids[is_labelled]
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}
    if head == "seq2seq":
        targets = torch.randint(10, 100, (4, width // 2), generator=generator)
        lengths = torch.tensor([[3], [width // 2], [2], [width // 4]])
        batch["labels"] = targets.masked_fill(torch.arange(width // 2) >= lengths, -100)
    elif head == "classes":
        batch["labels"] = torch.tensor([0, 1, 1, 0])
    elif head == "tags":
        batch["labels"] = torch.where(is_labelled, ids % 2, -100)
    elif head == "choices":
        batch = {name: batch[name].view(2, 2, width) for name in ("input_ids", "attention_mask")}
        batch["labels"] = torch.tensor([1, 0])
    return batch
