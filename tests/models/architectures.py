"""Tiny random models of many families, made and saved by plain transformers."""

import copy
import inspect

import torch
import transformers

from fw.models.backbone.loading import byte_tokenizer

END, PAD, START = 256, 257, 258
WINDOW = 12
SIZES = {
    32: "hidden_size n_embd d_model word_embed_proj_dim embedding_size lru_width",
    40: "intermediate_size ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim dff",
    16: "moe_intermediate_size shared_expert_intermediate_size",
    2: "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers "
    "decoder_layers num_key_value_heads num_experts_per_tok",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts rotary_dim state_size",
    8: "head_dim d_kv query_pre_attn_scalar",
    300: "max_position_embeddings n_positions max_seq_len context_length",
    264: "vocab_size decoder_vocab_size",
    WINDOW: "sliding_window window_size attention_window_size",
}
SMALL = {key: size for size, keys in SIZES.items() for key in keys.split()}
SMALL |= {"eos_token_id": END, "pad_token_id": PAD, "bos_token_id": START}
SMALL |= {"decoder_start_token_id": PAD, "forced_eos_token_id": None}

MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
ROUTED = {"output_router_logits": True}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0, 3.0, 5.0, 9.0]}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "image_size": 16}
VISION |= {"num_attention_heads": 2, "patch_size": 8}

ARCHITECTURES = {
    "bamba": MAMBA | {"attn_layer_indices": [1], "z_loss_coefficient": 0.01},
    "bart": {"decoder_start_token_id": END},
    "biogpt": {},
    "bloom": {},
    "codegen": {},
    "cohere": {},
    "cohere2": MIXED,
    "deepseek_v3": LATENT
    | {"v_head_dim": 8, "num_key_value_heads": 4, "n_group": 2, "topk_group": 1}
    | {"first_k_dense_replace": 1, "head_dim": 4},
    "falcon": {},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64},
    "falcon_mamba": {},
    "gemma": {},
    "gemma2": MIXED | {"attn_logit_softcapping": 2.0},
    "gemma3": {"text_config": "gemma3_text", "vision_config": VISION, "mm_tokens_per_image": 4},
    "gemma3_text": MIXED,
    "glm4": {},
    "gpt2": {},
    "gpt_bigcode": {"num_key_value_heads": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "gpt_neox": {},
    "gpt_oss": MIXED,
    "gptj": {},
    "granite": {"logits_scaling": 4.0, "embedding_multiplier": 3.0},
    "granitemoe": ROUTED,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "llama": {},
    "longt5": {"local_radius": 7},
    "m2m_100": {"decoder_start_token_id": END},
    "mamba": {},
    "mamba2": {"num_heads": 8, "n_groups": 1, "chunk_size": 8},
    "marian": {"scale_embedding": True},
    "mbart": {"decoder_start_token_id": END},
    "mistral": {},
    "mixtral": ROUTED,
    "mpt": {},
    "mt5": {},
    "olmo2": {},
    "olmoe": ROUTED,
    "opt": {},
    "pegasus": {},
    "phi": {},
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 20},
    "qwen2": MIXED | {"use_sliding_window": True, "tie_word_embeddings": True},
    "qwen2_moe": ROUTED,
    "qwen3": {},
    "qwen3_moe": {},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "rwkv": {},
    "smollm3": {},
    "stablelm": {},
    "starcoder2": {},
    "switch_transformers": ROUTED
    | {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "t5": {},
    "umt5": {},
    "xglm": {},
}


def settings_of(name):
    kind = transformers.CONFIG_MAPPING[name]
    defaults = kind().to_dict()
    known = {*defaults, *inspect.signature(kind.__init__).parameters}
    known |= {"decoder_start_token_id"} if defaults.get("is_encoder_decoder") else set()
    settings = {key: value for key, value in SMALL.items() if key in known}
    settings |= {
        key: 0.0
        for key, value in defaults.items()
        if isinstance(value, float) and ("drop" in key or "jitter" in key)
    }
    settings |= copy.deepcopy(ARCHITECTURES[name])
    if "text_config" in settings:
        settings["text_config"] = settings_of(settings["text_config"])
    return settings


def save(name, folder, **more):
    """Returns the config of fw's model for it."""
    config = transformers.AutoConfig.for_model(name, **settings_of(name) | more)
    seq2seq = config.is_encoder_decoder
    auto = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    network = auto.from_config(config)
    with torch.no_grad():  # fresh weights are so small that a mistake would hardly show
        for parameter in network.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    network.save_pretrained(folder)
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<pad>", "bos_token": "<s>"})
    tokenizer.add_special_tokens({"unk_token": tokenizer.eos_token})
    tokenizer.save_pretrained(folder)
    return {"name": "seq2seq_lm" if seq2seq else "causal_lm", "pretrained": str(folder)}
