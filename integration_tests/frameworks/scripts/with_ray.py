"""Two jobs for Ray Train that are written for DeepSpeed. Each fails once after a checkpoint, and Ray restarts it."""

import json
import os
import sys
import tempfile
from pathlib import Path

import deepspeed
import ray.train
import torch
import transformers
from ray.train.huggingface.transformers import RayTrainReportCallback
from ray.train.torch import TorchTrainer

HERE = Path.cwd()
OPTIONS = json.loads(sys.argv[1])


def own_loop():
    """As in Ray's example, each worker saves to a temporary folder, and Ray merges them."""
    model = transformers.AutoModelForCausalLM.from_pretrained(HERE / "llama")
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=OPTIONS["loop"])[0]
    if earlier := ray.train.get_checkpoint():
        with earlier.as_directory() as folder:
            engine.load_checkpoint(folder)
    batches = torch.load(HERE / "tokens.pt").view(-1, 2, 2, 8)[engine.global_steps :, engine.global_rank]
    for tokens in batches:
        engine.backward(engine(input_ids=tokens, labels=tokens).loss)
        engine.step()
        with tempfile.TemporaryDirectory() as folder:
            engine.save_checkpoint(folder)
            torch.distributed.barrier()
            ray.train.report({"step": engine.global_steps}, checkpoint=ray.train.Checkpoint.from_directory(folder))
        if engine.global_steps == 2:
            fail()


class FailOnce(transformers.TrainerCallback):
    def on_save(self, args, state, control, **_):
        if state.global_step == 2:
            fail()


def fail():
    ray.train.get_all_reported_checkpoints()  # It waits until Ray has them.
    raise RuntimeError("a planned failure")


def with_trainer():
    args = transformers.TrainingArguments(HERE / "trainer", **OPTIONS["trainer"])
    model = transformers.AutoModelForCausalLM.from_pretrained(HERE / "llama")
    rows = [{"input_ids": row, "labels": row} for row in torch.load(HERE / "tokens.pt")]
    trainer = transformers.Trainer(model, args, train_dataset=rows, callbacks=[RayTrainReportCallback, FailOnce])
    if earlier := ray.train.get_checkpoint():
        with earlier.as_directory() as folder:
            trainer.train(resume_from_checkpoint=os.path.join(folder, RayTrainReportCallback.CHECKPOINT_NAME))
    else:
        trainer.train()
    assert type(trainer.model_wrapped).__module__.startswith("shardwise") and args.world_size == 2


for job in (own_loop, with_trainer):
    once_more = ray.train.FailureConfig(max_failures=1)
    run = ray.train.RunConfig(name=job.__name__, storage_path=str(HERE / "ray"), failure_config=once_more)
    result = TorchTrainer(job, scaling_config=ray.train.ScalingConfig(num_workers=2), run_config=run).fit()
    result.checkpoint.to_directory(HERE / job.__name__)
