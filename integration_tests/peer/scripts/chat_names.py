"""Supervised fine-tuning with LoRA, from a pretrained folder to a merged file, by the calls of DeepSpeed-Chat."""

import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import deepspeed
import torch
import torch.distributed as dist
import transformers
from deepspeed.accelerator import get_accelerator
from deepspeed.compression.helper import recursive_getattr, recursive_setattr
from torch import nn
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

TOLERANCE = {"case_stage_2": 1e-4, "case_stage_3": 1e-4, "case_stage_3_trains_the_rest_too": 1e-4}
VOCABULARY = 32


class Adapted(nn.Module):
    """It takes over the parameters of a linear layer, which may be sharded already."""

    def __init__(self, linear):
        super().__init__()
        self.weight, self.bias = linear.weight.requires_grad_(False), linear.bias
        outputs, inputs = getattr(self.weight, "ds_shape", self.weight.shape)
        self.lora_down = nn.Parameter(torch.linspace(-0.3, 0.3, inputs * 2).sin().view(inputs, 2))
        self.lora_up = nn.Parameter(torch.zeros(2, outputs))

    def forward(self, x):
        return nn.functional.linear(x, self.weight, self.bias) + x @ self.lora_down @ self.lora_up


def released(params):
    status = deepspeed.runtime.zero.partition_parameters.ZeroParamStatus.NOT_AVAILABLE
    return [param for param in params if hasattr(param, "ds_id") and param.ds_status == status]


def tokens(seed):
    ids = torch.randint(VOCABULARY, (2, 6), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "labels": ids}


def evaluate(model):
    model.eval()
    with torch.no_grad():
        return float(model(**tokens(0), use_cache=False).loss)


def load_with_adapters(folder, config, only_adapters):
    hint = HfDeepSpeedConfig(config)  # At stage 3, the model is sharded as it is loaded.
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.resize_token_embeddings(VOCABULARY)  # Down, since the two libraries would draw new rows differently.
    del hint
    unset_hf_deepspeed_config()
    names = [name for name, module in model.named_modules() if isinstance(module, nn.Linear) and "layers." in name]
    for name in names:
        linear = recursive_getattr(model, name)
        recursive_setattr(model, name, Adapted(linear).to(linear.weight.device).to(linear.weight.dtype))
    if only_adapters:
        for name, param in model.named_parameters():
            param.requires_grad = "lora" in name
        model.enable_input_require_grads()
    return model


def parameter_groups(model):
    groups = {"lora": {"lr": 0.05}, "bias": {"weight_decay": 0.0}, "weight": {}}
    for name, param in model.named_parameters():
        if param.requires_grad:
            next(group for word, group in groups.items() if word in name).setdefault("params", []).append(param)
    return [group for group in groups.values() if "params" in group]


def merge_and_save(engine, file, stage):
    for name in [name for name, module in engine.named_modules() if isinstance(module, Adapted)]:
        layer = recursive_getattr(engine, name)
        with deepspeed.zero.GatheredParameters(released(layer.parameters()), modifier_rank=0, enabled=stage == 3):
            layer.weight.data += (layer.lora_down @ layer.lora_up).T
    if dist.get_rank() == 0:  # At stage 3 too, where the other rank has gone on, and the file is written anew.
        torch.save({name: value for name, value in engine.module.state_dict().items() if "lora" not in name}, file)
    if stage == 3:
        weights = {}
        for name, param in engine.module.named_parameters():
            with deepspeed.zero.GatheredParameters(released([param])):
                weights[name] = param.data.cpu()
        if dist.get_rank() == 0:
            torch.save({name: value for name, value in weights.items() if "lora" not in name}, file)
    dist.barrier()


def fine_tune(stage, only_adapters):
    folders = [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(folders)
    folder = Path(folders[0])
    get_accelerator().manual_seed_all(0)
    shape = {"hidden_size": 16, "word_embed_proj_dim": 16, "ffn_dim": 32, "num_attention_heads": 2}
    plain = transformers.OPTForCausalLM(
        transformers.OPTConfig(vocab_size=VOCABULARY + 3, num_hidden_layers=2, dropout=0.0, init_std=0.2, **shape)
    )
    if dist.get_rank() == 0:
        plain.save_pretrained(folder)
    dist.barrier()
    none = {"device": "none"}
    zero = {"stage": stage, "offload_param": none, "offload_optimizer": none, "memory_efficient_linear": False}
    config = {
        "train_batch_size": 8,
        "train_micro_batch_size_per_gpu": 2,
        "steps_per_print": 10,
        "gradient_clipping": 1.0,
        "zero_optimization": zero | {"stage3_param_persistence_threshold": 4e1, "stage3_max_live_parameters": 3e7},
        "hybrid_engine": {"enabled": False, "max_out_tokens": 512, "inference_tp_size": 1},
        "tensorboard": {"enabled": False, "output_path": "/ds_tensorboard_logs/", "job_name": "_tensorboard"},
    }
    model = load_with_adapters(folder, config, only_adapters)
    optimizer = torch.optim.AdamW(parameter_groups(model), lr=0.005, betas=(0.9, 0.95), eps=1e-3)
    scheduler = transformers.get_scheduler("cosine", optimizer, num_warmup_steps=0, num_training_steps=4)
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=optimizer,
        args=SimpleNamespace(local_rank=dist.get_rank()),
        config=config,
        lr_scheduler=scheduler,
        dist_init_required=True,
    )
    engine.gradient_checkpointing_enable()
    losses = [evaluate(engine)]
    for _ in range(2):
        engine.train()
        for index in range(4):
            engine.backward(engine(**tokens(2 * index + dist.get_rank()), use_cache=False).loss)
            engine.step()
        losses.append(evaluate(engine))
        engine.tput_timer.update_epoch_count()
    merge_and_save(engine, folder / "merged.bin", stage)
    saved = torch.load(folder / "merged.bin")
    plain.resize_token_embeddings(VOCABULARY)
    plain.load_state_dict(saved, strict=False)
    assert abs(evaluate(plain) - losses[-1]) < 1e-4 < losses[0] - losses[-1]
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder)
    return losses, saved


def case_stage_2():
    return fine_tune(2, only_adapters=False)


def case_stage_3():
    return fine_tune(3, only_adapters=True)


def case_stage_3_trains_the_rest_too():
    return fine_tune(3, only_adapters=False)
