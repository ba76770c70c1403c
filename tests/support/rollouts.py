"""Small trainers of TRL that sample or compare, and a record of all that a run gives."""

import random
import re
import zlib
from contextlib import nullcontext
from unittest import mock

import torch

from . import vision_models
from .accelerated import launched
from .hf_models import build, count_tokens
from .trainers import tokenizer, with_fsdp

WORDS = [number for number in range(4, 60) if not {"0", "2"} & set(str(number))]  # those two are special tokens
TRAINERS = {"grpo": "GRPO", "rloo": "RLOO", "kto": "KTO", "distillation": "Distillation"}


def prompts(kind, count):
    from datasets import Dataset

    rng = random.Random(count)

    def text(least, most):
        return "".join(f" {rng.choice(WORDS)}" for _ in range(rng.randint(least, most)))

    if kind == "kto":
        rows = [{"prompt": text(9, 20), "completion": text(1, 6), "label": rng.random() < 0.5} for _ in range(count)]
        return Dataset.from_list(rows)
    return Dataset.from_list([{"prompt": text(40, 50), "teacher_id": rng.choice("ab")} for _ in range(count)])


def drawn_completion(prompt_ids, number, step):
    rng = random.Random(zlib.crc32(repr((prompt_ids, number, step)).encode()))
    return [rng.randint(4, 59) for _ in range(rng.randint(1, 5))] + [2] * (rng.random() < 0.8)


def fixed_rollouts(texts, trainer):
    """They depend on the prompt, the step and the row among all processes', and on nothing else."""
    ids, first = trainer.processing_class(texts)["input_ids"], trainer.accelerator.process_index * len(texts)
    completions = [drawn_completion(each, first + row, trainer.state.global_step) for row, each in enumerate(ids)]
    is_models = [[int(token % 5 > 0) for token in each] for each in completions]
    return {"prompt_ids": ids, "completion_ids": completions, "logprobs": None, "env_mask": is_models}


class Reward:
    """It draws a random number, as one that asks a judge may."""

    __name__ = "reward"

    def __init__(self):
        self.seen = 0

    def __call__(self, prompts, completion_ids, log_metric, log_extra, **keywords):
        self.seen += len(prompts)
        torch.rand(1)
        log_metric("first", float(completion_ids[0][0]))
        log_extra("length", list(map(len, completion_ids)))
        return [sum(each) % 7 / 3 for each in completion_ids]


def make_trainer(kind, folder, cp_size=None, given=None, subclass=None, **changes):
    import trl

    from cpattn.integrations.huggingface import with_context_parallel

    settings = {
        "output_dir": str(folder), "use_cpu": True, "bf16": False, "optim": "sgd", "learning_rate": 0.1, "max_steps": 2,
        "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "per_device_eval_batch_size": 4,
        "logging_steps": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True, "max_grad_norm": 1e9,
    }  # fmt: skip
    more = {"train_dataset": prompts(kind, 48), "eval_dataset": prompts(kind, 8), "processing_class": tokenizer()}
    more["model"] = (given or {}).get("model") or build("llama", attention="sdpa")
    if kind != "kto":
        settings |= {"max_completion_length": 6, "generation_kwargs": {"eos_token_id": list(range(2, 12))}}
    if kind in ("grpo", "rloo"):
        settings |= {"num_generations": 4, "beta": 0.0}
        more["reward_funcs"] = Reward()
    else:
        more["ref_model" if kind == "kto" else "teacher_model"] = build("qwen3", attention="sdpa", hidden_size=16)
    cls = getattr(trl, f"{TRAINERS[kind]}Trainer")
    cls = subclass(cls) if subclass else cls
    if cp_size:
        cls, more = with_context_parallel(cls), more | {"cp_size": cp_size}
    # TRL would load its reference model by the model's name.
    reference = mock.Mock(side_effect=lambda *_, **__: build("llama", attention="sdpa", initializer_range=0.1))
    with mock.patch(f"trl.trainer.{kind}_trainer.create_model_from_path", reference):
        return cls(args=getattr(trl, f"{TRAINERS[kind]}Config")(**settings | changes), **more | (given or {}))


def outcome(trainer):
    """What must equal the run without cpattn."""
    logs = [
        {name: float(x) for name, x in log.items() if x is not None and not name.endswith(("time", "second", "flos"))}
        for log in trainer.state.log_history
    ]
    weights = {name: getattr(x, "full_tensor", x.detach)() for name, x in trainer.model.named_parameters()}
    samples = getattr(trainer, "_logs", {})
    printed = repr([list(samples.get(name, ())) for name in ("prompt", "completion")])
    texts = zlib.crc32(re.sub("<PIL.*?>", "", printed).encode())
    numbers = [list(samples.get("advantages", ())), [list(x) for x in samples.get("extra", {}).values()]]
    return {"weights": weights, "logs": logs, "texts": texts, "numbers": numbers}


def train(kind, folder, cp_size=None, given=dict, context=nullcontext, evaluates=True, resume=None, **changes):
    """The outcome, the tokens in each of the model's calls in training, and the rollouts that the reward has seen."""
    with launched(), context(), with_fsdp() if changes.get("fsdp") else nullcontext():
        limit = {"max_tokens_per_rank": changes.pop("limit")} if "limit" in changes else {}
        trainer = make_trainer(kind, folder, cp_size, given() | (limit if cp_size else {}), **changes)
        counts, before = count_tokens(trainer.model), [x.detach().clone() for x in trainer.model.parameters()]
        trainer.train(resume_from_checkpoint=resume)
        counts = list(counts)
        if evaluates:
            trainer.evaluate()
        found = outcome(trainer)
        assert not all(map(torch.equal, before, found["weights"].values()))
        return found, counts, getattr(getattr(trainer, "reward_funcs", [None])[0], "seen", 0)


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5, equal_nan=True)


def with_images():
    """Gemma 3 and its processor. All prompts have the same words, so only their images tell them apart."""
    import numpy as np
    import transformers
    from datasets import Dataset
    from PIL import Image

    words = tokenizer()
    marks = {"boi_token": "61", "eoi_token": "62", "image_token": str(vision_models.IMAGE)}
    words = type(words)(
        tokenizer_object=words.backend_tokenizer, pad_token="0", eos_token="2", extra_special_tokens=marks
    )
    template = "{% for part in messages[0].content %}{{ ' 61 ' if part.type == 'image' else part.text }}{% endfor %} 7"
    pixels = transformers.Gemma3ImageProcessorPil(size={"height": 4, "width": 4})
    processor = transformers.Gemma3Processor(pixels, words, chat_template=template, image_seq_length=4)
    rng = np.random.default_rng(0)
    prompt = [{"role": "user", "content": " 4 5 6 7 8 9 4 5 6"}]
    images = [Image.fromarray(rng.integers(256, size=(4, 4, 3), dtype=np.uint8)) for _ in range(16)]
    data = Dataset.from_list([{"prompt": prompt, "image": image} for image in images])
    return {
        "model": vision_models.build("gemma3"),
        "processing_class": processor,
        "train_dataset": data,
        "eval_dataset": data.take(2),
    }
