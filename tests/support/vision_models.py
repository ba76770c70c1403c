"""Small vision-language models of transformers, and batches with images for them."""

import torch

from .hf_models import SMALL

IMAGE, VIDEO = 63, 62
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
WINDOWED = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
TOWER = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 2}
QWEN_TOWER = {"hidden_size": 32, "depth": 2, "num_heads": 2, "patch_size": 2}
QWEN3_TOWER = QWEN_TOWER | {"intermediate_size": 16, "out_hidden_size": 32, "num_position_embeddings": 16}
SIGLIP = TOWER | {"image_size": 4, "vision_use_head": False}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
# With heads this small, the gated norm divides by outputs near zero. Its usual epsilon would magnify rounding tenfold.
HYBRID = {
    "rope_parameters": ROPE["rope_parameters"] | {"partial_rotary_factor": 1.0}, "linear_key_head_dim": 4,
    "linear_value_head_dim": 4, "layer_types": ["linear_attention", "full_attention"], "rms_norm_eps": 0.01,
}  # fmt: skip
MODELS = {
    "qwen2_vl": (ROPE, QWEN_TOWER | {"embed_dim": 16}, {"image_token_id": IMAGE}),
    "qwen2_5_vl": (
        ROPE, QWEN_TOWER | {"intermediate_size": 16, "out_hidden_size": 32, "window_size": 8,
                            "fullatt_block_indexes": [1]},
        {"image_token_id": IMAGE},
    ),
    "qwen3_vl_moe": (ROPE | EXPERTS, QWEN3_TOWER | {"deepstack_visual_indexes": [0]}, {"image_token_id": IMAGE}),
    "qwen3_5_moe": (HYBRID | EXPERTS | {"shared_expert_intermediate_size": 8}, QWEN3_TOWER, {"image_token_id": IMAGE}),
    "qwen3_vl": (ROPE, QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]}, {"image_token_id": IMAGE}),
    "qwen3_5": (HYBRID, QWEN3_TOWER, {"image_token_id": IMAGE}),
    "gemma3": (WINDOWED, SIGLIP, {"image_token_index": IMAGE, "mm_tokens_per_image": 4}),
    "gemma4": (
        WINDOWED | {"use_bidirectional_attention": "vision", "vocab_size_per_layer_input": 64, "global_head_dim": 16,
                    "hidden_size_per_layer_input": 4},
        TOWER | {"num_key_value_heads": 2, "head_dim": 8, "pooling_kernel_size": 2, "position_embedding_size": 8},
        {"image_token_id": IMAGE},
    ),
    "paligemma": ({}, SIGLIP | {"projection_dim": 32}, {"image_token_index": IMAGE, "projection_dim": 32}),
}  # fmt: skip


def has_videos(name):
    return name.startswith("qwen") or name == "gemma4"


def build(name):
    import transformers

    text, vision, others = MODELS[name]
    others = others | ({"video_token_id": VIDEO} if has_videos(name) else {})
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


def with_pictures(name, rows, seed=0):
    """A padded batch. A row lists its parts: so many tokens of text, or `(kind, frames, tokens in each frame)`."""
    generator = torch.Generator().manual_seed(seed)
    sequences, found = [], {}

    def add(key, x):
        found.setdefault(key, []).append(x)

    for row in rows:
        tokens = []
        for part in row:
            if isinstance(part, int):
                tokens += torch.randint(1, 60, (part,), generator=generator).tolist()
                continue
            kind, frames, size = part if has_videos(name) else ("image", 1, 4)
            frame = [IMAGE if kind == "image" else VIDEO] * size
            tokens += frame * frames if name.startswith("qwen2") else [*frame, 5] * frames  # with a time stamp
            pixels = "pixel_values" if kind == "image" else "pixel_values_videos"
            if name.startswith("qwen"):
                add(pixels, torch.randn(frames * 4 * size, 24, generator=generator))
                add(f"{kind}_grid_thw", torch.tensor([[frames, 2, 2 * size]]))
            elif name == "gemma4":
                places = torch.full((frames, 16, 2), -1)
                places[:, : 4 * size] = torch.cartesian_prod(torch.arange(2 * size), torch.arange(2))
                add(pixels, torch.rand(frames, 16, 12, generator=generator))
                add(f"{kind}_position_ids", places)
                if kind == "video":
                    add("num_frames_per_video", torch.tensor([frames]))
            else:
                add(pixels, torch.randn(1, 3, 4, 4, generator=generator))
        sequences.append(torch.tensor(tokens))
    tokens = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True)
    types = (tokens == IMAGE) + 2 * (tokens == VIDEO)
    if name == "paligemma":
        types = (torch.arange(tokens.shape[1]) >= 2).expand_as(tokens).long()
    batch = {"input_ids": tokens, "attention_mask": (tokens > 0).long()}
    batch["labels"] = tokens.where((tokens > 0) & (tokens < VIDEO), -100)
    batch["mm_token_type_ids" if has_videos(name) else "token_type_ids"] = types
    return batch | {key: torch.cat(parts) for key, parts in found.items()}


def count_pictures(model):
    """A list that gets the number of pictures in each call of the tower."""
    counts, tower = [], getattr(model.model, "visual", None) or model.model.vision_tower

    def note(module, arguments, keywords):
        pixels = arguments[0] if arguments else keywords["pixel_values"]
        counts.append(int(keywords["grid_thw"][:, 0].sum()) if "grid_thw" in keywords else len(pixels))

    tower.register_forward_pre_hook(note, with_kwargs=True)
    return counts
