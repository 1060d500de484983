"""Cases for a hand-written loop under Accelerate."""

import cases
import torch
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.state import AcceleratorState, GradientState
from cases import OPTIONS, WORLD
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 3))


def loader():
    """20 samples end an epoch in the middle of an update."""
    draws = torch.Generator().manual_seed(0)
    return DataLoader(TensorDataset(torch.randn(20, 6, generator=draws), torch.randn(20, 3, generator=draws)), 2)


def start(plugins=None):
    AcceleratorState._reset_state(reset_partial_state=True)  # A process of its own for each case would take too long.
    GradientState._reset_state()
    return Accelerator(gradient_accumulation_steps=4 // WORLD, deepspeed_plugins=plugins)


def plugin(variant):
    config = cases.config(variant)
    for key in ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"):
        config["zero_optimization"][key] = 50  # "auto" needs a Transformers model.
    return DeepSpeedPlugin(hf_ds_config=config)


def prepared(accelerator, seed=0):
    model = network(seed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
    # Accelerate steps a schedule once for each rank.
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.8 ** (step // WORLD))
    return accelerator.prepare(model, optimizer, loader(), schedule)


def epoch(accelerator, model, optimizer, batches, schedule, teacher=None):
    total = 0.0
    for x, y in batches:
        with accelerator.accumulate(model):
            with torch.no_grad():
                target = teacher(x) if teacher else y
            loss = nn.functional.mse_loss(model(x), target)
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        total += accelerator.gather(loss.detach()).sum().item()
    return total


def save(accelerator, model, folder):
    state = accelerator.get_state_dict(model)
    if accelerator.is_main_process:
        (folder / "saved").mkdir()
        save_file(state, folder / "saved" / "model.safetensors")


def loop(folder, variant):
    """The variant `launcher` takes its settings from the flags of `accelerate launch`."""
    accelerator = start(plugin(variant) if variant not in ("", "launcher") else None)
    assert accelerator.num_processes == WORLD
    assert accelerator.distributed_type == ("DEEPSPEED" if OPTIONS.deepspeed else "NO")
    parts = prepared(accelerator)
    losses = [epoch(accelerator, *parts)]
    accelerator.save_state(folder / "state")
    losses.append(epoch(accelerator, *parts))
    accelerator.wait_for_everyone()
    accelerator.load_state(folder / "state")
    losses += [epoch(accelerator, *parts), epoch(accelerator, *parts)]
    assert losses[1] == losses[2] != losses[3]
    save(accelerator, parts[0], folder)
    return {"loss": losses}


def several(folder, variant):
    """Two models that train, each with an Accelerator of its own, and a frozen teacher."""
    names = ("first", "second", "teacher")
    first = start({name: plugin(variant) for name in names} if variant else None)
    second = Accelerator(gradient_accumulation_steps=4 // WORLD)
    select = first.state.select_deepspeed_plugin if variant else lambda name: None
    parts = prepared(first, seed=1)
    select("second")
    others = prepared(second, seed=2)
    select("teacher")
    teacher, _ = first.prepare(network(3).requires_grad_(False), loader())
    select("first")
    first.save_state(folder / "state")
    epoch(first, *parts)
    first.load_state(folder / "state")
    losses = [epoch(first, *parts, teacher=teacher)]
    select("second")
    losses.append(epoch(second, *others, teacher=parts[0]))
    save(second, others[0], folder)
    return {"loss": losses}
