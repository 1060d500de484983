"""Cases for TRL."""

import math

import cases
import torch
from cases import OPTIONS, WORLD
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from with_trainer import arguments, finish, is_sharded, samples, tiny


def texts(count, start=0, stop=8):
    return [" ".join(f"w{token}" for token in sample["input_ids"][start:stop]) for sample in samples(count)]


def tokenizer():
    return AutoTokenizer.from_pretrained(OPTIONS.inputs / "llama")


def sft(folder, variant):
    args = arguments(folder, variant, SFTConfig, bf16=False)
    data = Dataset.from_dict({"text": [text[: 15 + i] for i, text in enumerate(texts(16))]})
    trainer = SFTTrainer(str(OPTIONS.inputs / "llama"), args, train_dataset=data, processing_class=tokenizer())
    trainer.train()
    return finish(trainer)


def even_sft(folder, variant):
    """Under sequence parallelism Trainer weighs micro-batches alike, however many tokens they have."""
    args = arguments(folder, variant, SFTConfig, bf16=False)
    trainer = SFTTrainer(
        tiny(), args, train_dataset=Dataset.from_dict({"text": texts(16)}), processing_class=tokenizer()
    )
    trainer.train()
    return finish(trainer)


def dpo(folder, variant):
    if config := cases.config(variant):  # TRL leaves "auto" unfilled, and the default keeps a tiny model whole.
        config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
    args = arguments(folder, variant, DPOConfig, deepspeed=config, bf16=False)
    answers = {"chosen": texts(16, 3, 6), "rejected": texts(16, 6, 8)}
    data = Dataset.from_dict({"prompt": texts(16, 0, 3)} | {k: [" " + a for a in v] for k, v in answers.items()})
    reference = tiny()
    trainer = DPOTrainer(tiny(), reference, args, train_dataset=data, processing_class=tokenizer())
    trainer.train()
    assert is_sharded(reference) == variant.startswith("3")
    return finish(trainer)


class SameDraws(TrainerCallback):
    """Each micro-batch samples from the same seed, whichever rank it falls to."""

    def on_step_begin(self, *args, **kwargs):
        torch.manual_seed(0)

    on_substep_end = on_step_begin


def grpo(folder, variant):
    settings = {"num_generations": 2, "steps_per_generation": 1, "max_completion_length": 4, "loss_type": "grpo"}
    settings |= {"beta": 0.1, "shuffle_dataset": False, "ds3_gather_for_generation": "sharded" not in variant}
    settings |= {"gradient_accumulation_steps": 2 // WORLD, "max_steps": 3, "bf16": False}
    data = Dataset.from_dict({"prompt": texts(8, 0, 3)})

    def build():
        args = arguments(folder, variant, GRPOConfig, **settings)
        model, callbacks = str(OPTIONS.inputs / "llama"), [SameDraws()]
        return GRPOTrainer(model, _reward, args, data, data, processing_class=tokenizer(), callbacks=callbacks)

    if variant.startswith("3"):  # It generates through an engine that has no optimizer.
        assert math.isfinite(build().evaluate()["eval_loss"])
    trainer = build()
    trainer.train()
    return finish(trainer, reward=[entry["reward"] for entry in trainer.state.log_history if "reward" in entry])


def _reward(completion_ids, **_):
    return [float(sum(tokens)) for tokens in completion_ids]
