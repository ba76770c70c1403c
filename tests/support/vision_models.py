"""Small vision-language models of transformers, and batches with images for them."""

import torch

from .hf_models import SMALL

IMAGE = 63
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
WINDOWED = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
TOWER = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 2}
QWEN_TOWER = {"hidden_size": 32, "depth": 2, "num_heads": 2, "patch_size": 2}
QWEN3_TOWER = QWEN_TOWER | {"intermediate_size": 16, "out_hidden_size": 32, "num_position_embeddings": 16}
SIGLIP = TOWER | {"image_size": 4, "vision_use_head": False}
MODELS = {
    "qwen2_vl": (ROPE, QWEN_TOWER | {"embed_dim": 16}, {"image_token_id": IMAGE}),
    "qwen3_vl": (ROPE, QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]}, {"image_token_id": IMAGE}),
    "qwen3_5": (
        {"rope_parameters": ROPE["rope_parameters"] | {"partial_rotary_factor": 1.0}, "linear_key_head_dim": 4,
         "linear_value_head_dim": 4, "layer_types": ["linear_attention", "full_attention"]},
        QWEN3_TOWER, {"image_token_id": IMAGE},
    ),
    "gemma3": (WINDOWED, SIGLIP, {"image_token_index": IMAGE, "mm_tokens_per_image": 4}),
    "gemma4": (
        WINDOWED | {"use_bidirectional_attention": "vision", "vocab_size_per_layer_input": 64, "global_head_dim": 8,
                    "hidden_size_per_layer_input": 4},
        TOWER | {"num_key_value_heads": 2, "head_dim": 8, "pooling_kernel_size": 2, "position_embedding_size": 8},
        {"image_token_id": IMAGE},
    ),
    "paligemma": ({}, SIGLIP | {"projection_dim": 32}, {"image_token_index": IMAGE, "projection_dim": 32}),
}  # fmt: skip


def build(name):
    import transformers

    text, vision, others = MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, text_config=SMALL | text, vision_config=dict(vision), **others)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    for weight in model.parameters():  # Gemma 3's projection starts at zero
        weight.data += 0.05 * torch.randn_like(weight)
    return model


def collate(name):
    """Three images of four tokens, in two rows. The second row is padded."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(1, 60, (2, 19), generator=generator)
    tokens[0, 2:6] = tokens[0, 8:12] = tokens[1, 5:9] = IMAGE
    tokens[1, 15:] = 0
    is_image = (tokens == IMAGE).long()
    batch = {
        "input_ids": tokens,
        "attention_mask": (tokens > 0).long(),
        "labels": tokens.where(tokens % IMAGE > 0, -100),
    }
    if name.startswith("qwen"):
        grids = torch.tensor([[1, 4, 4], [1, 2, 8], [1, 8, 2]])
        pixels = torch.randn(48, 24, generator=generator)
        return batch | {"pixel_values": pixels, "image_grid_thw": grids, "mm_token_type_ids": is_image}
    if name == "gemma4":
        places = torch.cartesian_prod(torch.arange(4), torch.arange(4)).expand(3, -1, -1)
        pixels = torch.rand(3, 16, 12, generator=generator)
        return batch | {"pixel_values": pixels, "image_position_ids": places, "mm_token_type_ids": is_image}
    is_suffix = (torch.arange(19) >= torch.tensor([[13], [10]])).long()
    types = is_suffix if name == "paligemma" else is_image
    return batch | {"pixel_values": torch.randn(3, 3, 4, 4, generator=generator), "token_type_ids": types}
