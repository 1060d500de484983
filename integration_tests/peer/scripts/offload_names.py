"""DeepSpeed's names for offloaded state and stage 3 parameters."""

import deepspeed
import torch


def case_stage_3_parameters():
    model = torch.nn.Linear(8, 8)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    return {"shape": tuple(model.weight.ds_shape), "weight": deepspeed.utils.safe_get_full_fp32_param(model.weight)}
