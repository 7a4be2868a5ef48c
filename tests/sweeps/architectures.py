"""Every architecture that transformers lists for a task, shrunk until it trains in a second."""

import torch
import transformers as hf
from transformers.models.auto import modeling_auto as auto

VOCABULARY = 97
TASKS = {
    "causal": (auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, hf.AutoModelForCausalLM),
    "masked": (auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, hf.AutoModelForMaskedLM),
    "seq2seq": (auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, hf.AutoModelForSeq2SeqLM),
    "image": (
        auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
        hf.AutoModelForImageClassification,
    ),
}
_KEYS_BY_SIZE = {
    1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups",
    2: """num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers depth top_k
        num_decoder_layers num_encoder_layers num_experts_per_tok moe_topk moe_k""",
    3: "num_key_value_heads num_kv_heads linear_num_key_heads",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim",
    6: """num_attention_heads n_head n_heads num_heads encoder_attention_heads
        decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads
        linear_num_value_heads""",
    8: """head_dim d_kv d_head qk_rope_head_dim qk_nope_head_dim v_head_dim linear_key_head_dim
        linear_value_head_dim state_size mamba_d_state chunk_size mamba_chunk_size patch_size
        hidden_size_per_layer_input""",
    16: "kv_lora_rank q_lora_rank",
    32: "image_size",
    48: """hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim
        attention_hidden_size lru_width""",
    64: "max_position_embeddings n_positions max_seq_len",
    72: """intermediate_size ffn_dim d_ff n_inner d_inner dff hidden_dim ffn_hidden_size
        encoder_ffn_dim decoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size
        shared_intermediate_size intermediate_size_mlp expert_ffn_hidden_size
        dense_intermediate_size""",
    VOCABULARY: """vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size
        decoder_vocab_size""",
}
_SIZES = {key: size for size, keys in _KEYS_BY_SIZE.items() for key in keys.split()}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
_VARIATIONS = [
    {},
    {"num_key_value_heads": 6},
    {"num_hidden_layers": 4},
    {"num_heads": 12, "mamba_n_heads": 12, "mamba_d_head": 8},
]
_MOST_PARAMETERS = 3_000_000


def _shrunk(config, sizes):
    changes = {}
    for key, value in vars(config).items():
        if isinstance(value, hf.PreTrainedConfig):
            changes[key] = _shrunk(value, sizes) | {"model_type": value.model_type}
        elif key in _TOKENS:
            changes[key] = _TOKENS[key]
        elif key in sizes and (type(value) is int or key == "num_key_value_heads"):
            changes[key] = sizes[key]
        elif isinstance(value, float) and ("drop" in key or "jitter" in key):
            changes[key] = 0.0
        elif key in ("is_decoder", "use_cache"):
            changes[key] = value and key != "use_cache"
    return changes


def batch(task, rows=5, length=11):
    draw = torch.Generator().manual_seed(0)
    if task == "image":
        pixels = torch.randn(rows, 3, 32, 32, generator=draw)
        return {"pixel_values": pixels, "labels": torch.arange(rows) % 2}
    mask = torch.arange(length) < length - torch.arange(rows)[:, None] * 3 % 7
    ids = torch.randint(3, VOCABULARY, (rows, length), generator=draw) * mask
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def build(task, config):
    torch.manual_seed(0)
    return TASKS[task][1].from_config(config, dtype=torch.float32).train()


def _reference(task, name, variation):
    kind = hf.CONFIG_MAPPING[name]
    config = kind(**_shrunk(kind(), _SIZES | variation))
    with torch.device("meta"):
        if build(task, config).num_parameters() > _MOST_PARAMETERS:
            return None
    model = build(task, config)
    loss = model(**batch(task)).loss
    loss.backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    is_repeatable = loss == model(**batch(task)).loss
    is_finite = all(grad.isfinite().all() for grad in grads.values())
    return (config, loss.item(), grads) if is_repeatable and is_finite else None


def reference(task, name):
    """A small config, and plain PyTorch's loss and gradients on it. None if there is none."""
    for variation in _VARIATIONS:
        try:
            found = _reference(task, name, variation)
        except Exception:  # sizes that do not suit an architecture can fail in any way
            continue
        if found:
            return found
    return None
