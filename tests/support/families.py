"""Small configs of today's architectures, with windows and chunks that short prompts pass."""

from dataclasses import dataclass

import torch
import transformers

from tests.support.models import SIZES, byte_tokenizer, on_host


@dataclass(frozen=True)
class Case:
    model_type: str
    text: dict
    tower: dict | None = None
    outer: dict | None = None
    runner: str = "transformers"


def rope(kind="default", **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **more}}


def without(options, *keys):
    return {key: value for key, value in options.items() if key not in keys}


SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
BASE = SIZES | {"vocab_size": 280, "hidden_size": 64, "initializer_range": 0.1, "pad_token_id": 256}
WIDE = BASE | {"head_dim": 32}
WINDOWS = {"sliding_window": 16, "layer_types": [SLIDING, FULL]}
CHOICE = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
MOE = CHOICE | {"num_experts": 8}
SHARED_MOE = MOE | {"shared_expert_intermediate_size": 24}
ROUTED = CHOICE | {"n_routed_experts": 8}
GROUPED = ROUTED | {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
LATENT = BASE | {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 24}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 24, "v_head_dim": 32}
SPARSE = {"index_topk": 32, "index_head_dim": 16, "index_n_heads": 32}
DELTA = {"linear_key_head_dim": 16, "linear_value_head_dim": 24, "layer_types": [LINEAR, FULL]}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 32}
QWEN35 = WIDE | DELTA | rope(partial_rotary_factor=0.25, mrope_section=[2, 1, 1])
YARN = rope(
    "yarn", factor=128.0, original_max_position_embeddings=64, mscale=1.0, mscale_all_dim=1.0
)
GEMMA4 = WIDE | WINDOWS | {"global_head_dim": 64, "final_logit_softcapping": 30.0}
GEMMA4_LARGE = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_LARGE |= {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0}
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
QWEN_TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
QWEN_TOWER |= {"out_hidden_size": 64, "patch_size": 4}
GEMMA4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 64}
PIXTRAL = TOWER | {"model_type": "pixtral", "head_dim": 16, "image_size": 64, "patch_size": 4}

FAMILIES = {
    "ministral3": Case(
        "ministral3",
        WIDE | {"rope_parameters": YARN["rope_parameters"] | {"llama_4_scaling_beta": 0.1}},
    ),
    "granite": Case("granite", BASE | {"embedding_multiplier": 12.0, "logits_scaling": 4.0}),
    "qwen3_moe": Case("qwen3_moe", WIDE | MOE | {"norm_topk_prob": True}),
    "glm4_moe": Case("glm4_moe", WIDE | ROUTED),
    "glm4_moe_lite": Case("glm4_moe_lite", LATENT | ROUTED),
    "deepseek_v3": Case("deepseek_v3", LATENT | GROUPED | YARN | {"v_head_dim": 24}),
    "gpt_oss": Case("gpt_oss", WIDE | WINDOWS | {"num_local_experts": 8, "num_experts_per_tok": 2}),
    "llama4_text": Case(
        "llama4_text",
        WIDE
        | {"intermediate_size_mlp": 96, "num_local_experts": 4, "no_rope_layers": [1, 0]}
        | {"attention_chunk_size": 24, "floor_scale": 32},
    ),
    "qwen3_next": Case("qwen3_next", WIDE | DELTA | SHARED_MOE),
    "kimi_linear": Case(
        "kimi_linear",
        LATENT
        | CHOICE
        | {"q_lora_rank": None, "num_local_experts": 8, "layer_types": [LINEAR, FULL]}
        | {"linear_head_dim": 16, "linear_num_heads": 4},
    ),
    "granitemoehybrid": Case(
        "granitemoehybrid",
        BASE | MAMBA | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 32},
    ),
    "nemotron_h": Case(
        "nemotron_h",
        without(WIDE, "num_hidden_layers")
        | {"hybrid_override_pattern": "ME*", "mamba_num_heads": 8, "mamba_head_dim": 16}
        | {"ssm_state_size": 16, "n_groups": 2, "chunk_size": 32, "moe_intermediate_size": 24}
        | {"moe_shared_expert_intermediate_size": 24},
    ),
    "lfm2_moe": Case(
        "lfm2_moe", BASE | MOE | {"layer_types": ["conv", FULL], "num_dense_layers": 1}
    ),
    "jamba": Case(
        "jamba", BASE | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4}
    ),
    "falcon_mamba": Case("falcon_mamba", BASE),
    "modernbert-decoder": Case("modernbert-decoder", BASE | {"local_attention": 32}),
    "qwen3_5": Case("qwen3_5", QWEN35, QWEN_TOWER),
    "qwen3_5_moe": Case(
        "qwen3_5_moe", without(QWEN35, "intermediate_size") | SHARED_MOE, QWEN_TOWER
    ),
    "qwen2_5_vl": Case(
        "qwen2_5_vl",
        BASE | rope(mrope_section=[2, 3, 3]),
        QWEN_TOWER | {"fullatt_block_indexes": [1], "window_size": 16},
    ),
    "qwen3_vl": Case(
        "qwen3_vl",
        WIDE | rope(mrope_section=[6, 5, 5]),
        QWEN_TOWER | {"deepstack_visual_indexes": [0]},
    ),
    "gemma3": Case(
        "gemma3",
        WIDE | WINDOWS | {"query_pre_attn_scalar": 32},
        TOWER | {"image_size": 48, "patch_size": 8, "vision_use_head": False},
        {"mm_tokens_per_image": 36},
    ),
    "gemma4": Case(
        "gemma4",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 280},
        GEMMA4_TOWER,
    ),
    "gemma4-experts": Case(
        "gemma4",
        GEMMA4_LARGE
        | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2}
        | {"moe_intermediate_size": 24},
        GEMMA4_TOWER,
    ),
    "gemma4_unified": Case(
        "gemma4_unified", without(GEMMA4_LARGE, "hidden_size_per_layer_input"), {}
    ),
    "mistral3": Case("mistral3", WIDE | {"model_type": "mistral", "sliding_window": None}, PIXTRAL),
    "mistral3-latent": Case("mistral3", LATENT | ROUTED | {"model_type": "mistral4"}, PIXTRAL),
    "muse_glimmer": Case(
        "muse_glimmer",
        WIDE | WINDOWS,
        TOWER | {"pos_emb_height": 4, "pos_emb_width": 4},
        {"out_hidden_size": 128, "projector_hidden_size": 32},
    ),
    "deepseek_v32": Case("deepseek_v32", LATENT | GROUPED | SPARSE, runner="one-at-a-time"),
    # It picks all keys here. Among tied ones, transformers' own cache picks others than no cache.
    "glm_moe_dsa": Case(
        "glm_moe_dsa", LATENT | GROUPED | SPARSE | {"index_topk": 128}, runner="one-at-a-time"
    ),
    "deepseek_v4": Case(
        "deepseek_v4",
        without(WIDE, "intermediate_size")
        | ROUTED
        | SPARSE
        | {"num_key_value_heads": 1, "q_lora_rank": 24, "o_groups": 2, "o_lora_rank": 16}
        | {"sliding_window": 16, "partial_rotary_factor": 0.25, "mlp_layer_types": ["moe"] * 2},
        runner="one-at-a-time",
    ),
    "qwen4": Case(
        "qwen4",
        QWEN35
        | {"layer_types": [LINEAR, "indexed_attention"], "hc_lowrank": 8, "indexer_n_heads": 32}
        | {"indexer_head_dim": 32, "indexer_budget": 32},
        QWEN_TOWER,
        runner="one-at-a-time",
    ),
}


def make_config(name, **outer):
    case = FAMILIES[name]
    options = case.text if case.tower is None else {"text_config": dict(case.text)}
    options = options | ({"vision_config": dict(case.tower)} if case.tower else {})
    return transformers.AutoConfig.for_model(
        case.model_type, **options | (case.outer or {}) | outer
    )


def auto_class(config):
    is_composite = config.get_text_config() is not config
    return getattr(transformers, f"AutoModelFor{'ImageTextToText' if is_composite else 'CausalLM'}")


@on_host()
def save_random(folder, config):
    """Stores it in bfloat16, as real checkpoints are."""
    torch.manual_seed(0)
    model = auto_class(config).from_config(config)
    for tensor in model.state_dict().values():  # ones and zeros would hide mistakes
        if tensor.is_floating_point() and tensor.numel() and tensor.min() == tensor.max():
            tensor += 0.1 * torch.randn_like(tensor)
    model.to(torch.bfloat16).save_pretrained(folder)


def make_family(folder, name):
    save_random(folder, make_config(name))
    byte_tokenizer().save_pretrained(folder)
    return folder


@on_host()
def load_reference(folder):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "use_kernels": False}
    return auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, **options
    )
