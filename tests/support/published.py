"""The configs and tensors of published checkpoints, written out from public listings of their files.

Nothing here comes from transformers' classes. Only the numbers of layers and experts are reduced.
"""

COMMON = {"num_hidden_layers": 4, "hidden_act": "silu", "rms_norm_eps": 1e-6, "attention_bias": False}
COMMON |= {"max_position_embeddings": 262144, "dtype": "bfloat16"}
DELTA = COMMON | {"full_attention_interval": 4, "head_dim": 256, "num_attention_heads": 16}
DELTA |= {"linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
DELTA |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "num_key_value_heads": 2}
MOE = {"hidden_size": 2048, "num_experts": 2, "num_experts_per_tok": 2, "mlp_only_layers": []}
SHARED = MOE | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
OLDER = {"decoder_sparse_step": 1, "norm_topk_prob": True, "rope_scaling": None, "rope_theta": 10_000_000}
OLDER |= {"vocab_size": 151936, "tie_word_embeddings": False, "use_sliding_window": False}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}


def wrapper(family, tied, **text):
    rope = {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}
    text |= {"model_type": f"{family}_text", "attn_output_gate": True, "vocab_size": 248320}
    text |= {"mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1}
    text["rope_parameters"] = rope | {"rope_theta": 10_000_000, "rope_type": "default"}
    outer = {"model_type": family, "tie_word_embeddings": tied, "vision_config": {"model_type": family}}
    return outer | {"text_config": DELTA | text}


def attention(hidden, q, kv, out, head):
    shapes = {"q_proj": (q, hidden), "k_proj": (kv, hidden), "v_proj": (kv, hidden), "o_proj": (hidden, out)}
    return {f"self_attn.{x}.weight": s for x, s in (shapes | {"q_norm": (head,), "k_norm": (head,)}).items()}


def delta(hidden, **projections):
    shapes = {f"in_proj_{x}.weight": (rows, hidden) for x, rows in projections.items()}
    shapes |= {"A_log": (32,), "dt_bias": (32,), "conv1d.weight": (8192, 1, 4), "norm.weight": (128,)}
    return {f"linear_attn.{x}": s for x, s in (shapes | {"out_proj.weight": (hidden, 4096)}).items()}


def mlp(at, hidden, width):
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    return {f"{at}.{x}_proj.weight": shape for x, shape in shapes.items()}


def single(width):
    experts = mlp("mlp.experts.0", 2048, width) | mlp("mlp.experts.1", 2048, width)
    return experts | {"mlp.gate.weight": (2, 2048)}


STACKED = {"mlp.experts.gate_up_proj": (2, 1024, 2048), "mlp.experts.down_proj": (2, 2048, 512)}
STACKED["mlp.gate.weight"] = 2, 2048
SHARED_EXPERT = mlp("mlp.shared_expert", 2048, 512) | {"mlp.shared_expert_gate.weight": (1, 2048)}
FLAT = {"qkv": 8192, "z": 4096, "a": 32, "b": 32}
GATED = attention(2048, 8192, 512, 4096, 256)
# The config, the first three layers' mixer, the fourth's, and the MLP.
MODELS = {
    "Qwen3.5-4B": (
        wrapper("qwen3_5", True, hidden_size=2560, intermediate_size=9216, num_key_value_heads=4),
        delta(2560, **FLAT),
        attention(2560, 8192, 1024, 4096, 256),
        mlp("mlp", 2560, 9216),
    ),
    "Qwen3.5-35B-A3B": (
        wrapper("qwen3_5_moe", False, **SHARED),
        delta(2048, **FLAT),
        GATED,
        STACKED | SHARED_EXPERT,
    ),
    "Qwen3.6-35B-A3B": (
        wrapper("qwen3_5_moe", False, **SHARED),
        delta(2048, **FLAT),
        GATED,
        single(512) | SHARED_EXPERT,
    ),
    "Qwen3-Next-80B-A3B": (
        DELTA
        | SHARED
        | OLDER
        | {"model_type": "qwen3_next", "intermediate_size": 5120, "partial_rotary_factor": 0.25},
        delta(2048, qkvz=12288, ba=64),
        GATED,
        single(512) | SHARED_EXPERT,
    ),
    "Qwen3-30B-A3B-2507": (
        COMMON
        | MOE
        | OLDER
        | {"model_type": "qwen3_moe", "intermediate_size": 6144, "moe_intermediate_size": 768}
        | {"head_dim": 128, "num_attention_heads": 32, "num_key_value_heads": 4, "max_window_layers": 48},
        *[attention(2048, 4096, 512, 4096, 128)] * 2,
        single(768),
    ),
}
