"""A model as a list of layers, its engine and its grid."""

import itertools

import deepspeed
import torch
import torch.nn.functional as F
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology
from torch import nn


class Reporting(PipelineModule):
    def get_additional_losses(self):
        return {"calls": torch.tensor(float(self.micro_offset))}


def make(stages, **options):
    layers = [
        TiedLayerSpec("ends", nn.Linear, 4, 6, bias=False),
        LayerSpec(nn.Linear, 6, 6),
        torch.tanh,
        LayerSpec(nn.Linear, 6, 6),
        TiedLayerSpec("ends", nn.Linear, 4, 6, bias=False, forward_fn=lambda layer, x: x @ layer.weight),
    ]
    return Reporting(
        layers, num_stages=stages, loss_fn=F.mse_loss, seed_layers=True, seed_fn=torch.manual_seed, **options
    )


def case_training_and_evaluation():
    found = []
    rows = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
    for stages, stage, method in ((2, 0, "uniform"), (2, 1, "parameters"), (1, 1, "type:linear")):
        model = make(stages, partition_method=method)
        config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3, "gradient_clipping": 0}
        config["zero_optimization"] = {"stage": stage}
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, eps=0.05)
        data = [(row, row.flip(0)) for row in rows]
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config, training_data=data)[0]
        pairs = itertools.repeat((rows[:2], rows[2:4]))
        # It comes first, since DeepSpeed adds the outputs to the last loss.
        outputs = engine.eval_batch(pairs, compute_loss=False, reduce_output=None, num_micro_batches=2)
        losses = [float(engine.train_batch()) for _ in range(5)]
        loss, logits = engine.eval_batch(pairs, return_logits=True)
        counts = [engine.global_steps, engine.global_samples, engine.micro_batches, engine.num_stages, engine.stage_id]
        calls = float(engine.get_additional_losses()["calls"])
        found.append(
            [losses, float(loss), logits, outputs, counts, calls, isinstance(engine, deepspeed.PipelineEngine)]
        )
    return found, make(2, partition_method="uniform").state_dict()


def case_topology():
    topology = PipeModelDataParallelTopology(num_pp=2, num_mp=2, num_dp=3)
    answers = [topology.get_axis_comm_lists(axis) for axis in ("pipe", "data", "model", "other")]
    answers += [tuple(topology.get_coord(7)), topology.get_rank(pipe=1, data=2, model=0), topology.get_rank_repr(5)]
    answers += [topology.filter_match(pipe=1, model=0), topology.get_axis_list("data", 1), topology.get_dim("other")]
    grid = make(2).mpu()
    kinds = ("pipe", "data", "model", "slice")
    answers += [getattr(grid, f"get_{kind}_parallel_{what}")() for kind in kinds for what in ("rank", "world_size")]
    return answers, grid.stage_to_global(1), grid.pp_group, grid.is_first_stage
