"""What a steady step waits for, pins, copies and launches on two simulated GPUs. docs/offload.md has the table."""

import gc
from collections import Counter
from typing import NamedTuple

import pytest
import torch
from torch import nn

import shardwise
from scenario import config
from shardwise.planning import plan
from simulated_cuda import counting, pinned_bytes
from together import STAGES, Together

gpus = Together(layouts=[("cuda", 2)])
SIDE = 64
PART = SIDE * SIDE // 2 * 2  # Bytes: one rank's part of a layer in bf16. It fills whole pages.
STAGED_WINDOWS = 3
OTHER_LAUNCHES = {1: 5, 3: 13}  # For the norm and the loss's scale, by the number of micro-batches.
OFFLOADS = {
    "none": (),
    "optimizer": ("offload_optimizer",),
    "param": ("offload_param",),
    "both": ("offload_optimizer", "offload_param"),
}
KEYS = ("host waits", "pinned bytes", "bytes to host", "bytes to device", "pageable bytes", "launches", "kernels")


class Run(NamedTuple):
    """Each layer is one unit, and one window of the update."""

    stage: int
    offload: str
    layers: int = 5
    micro_batches: int = 3

    def model(self):
        return nn.Sequential(*(nn.Linear(SIDE, SIDE, bias=False) for _ in range(self.layers)))

    def config(self, optimizer="AdamW", **zero):
        zero |= {"reduce_bucket_size": SIDE * SIDE, "allgather_bucket_size": SIDE * SIDE}
        zero |= {name: {"device": "cpu", "pin_memory": True} for name in OFFLOADS[self.offload]}
        settings = {"gradient_accumulation_steps": self.micro_batches, "gradient_clipping": 1.0}
        return config(self.stage, zero, bf16={"enabled": True}, optimizer={"type": optimizer}, **settings)


def measured(run, **settings):
    """The third step. The launches of the model itself are left out."""
    gc.collect()
    pinned_before = pinned_bytes()
    engine = shardwise.initialize(model=run.model(), config=run.config(**settings))[0]
    x = torch.ones(1, SIDE, dtype=torch.bfloat16, device=engine.device)
    for _ in range(3):
        with counting() as counts:
            for _ in range(run.micro_batches):
                engine.backward(engine(x).sum())
                engine.step()
    counts["pinned bytes"] = pinned_bytes() - pinned_before
    engine.destroy()

    plain = run.model().to(x.device, x.dtype)
    with counting() as own:
        plain(x).sum().backward()
    counts["launches"] -= run.micro_batches * own["launches"]
    return counts


def expected(run):
    layers, counts = run.layers, Counter()
    part = PART if run.stage else 2 * PART
    weights = layers * part  # Bytes of the weights that this rank updates, and of their gradients.
    reductions = run.micro_batches if run.stage >= 2 else 1
    state_is_away = "offload_optimizer" in OFFLOADS[run.offload]
    weights_are_away = "offload_param" in OFFLOADS[run.offload]

    counts["host waits"] = 1  # For the norm.
    if state_is_away and run.stage:  # The gradients leave after each reduction, and return for the next.
        counts["host waits"] += 1
        counts["pinned bytes"] += weights
        counts["bytes to host"] += reductions * weights
        counts["bytes to device"] += (reductions - 1) * weights
    if weights_are_away:  # They are gathered in forward, and again in backward but for the first layer's.
        counts["pinned bytes"] += weights
        counts["bytes to device"] += run.micro_batches * (2 * weights - part)
        counts["bytes to device"] += part  # The last backward reads ahead for a forward, but the step comes first.
        counts["host waits"] += not state_is_away or reductions == 1  # For that copy, unless a gradient follows it.
    if state_is_away != weights_are_away:  # The weights go to the state, and back.
        counts["bytes to host"] += weights
        counts["bytes to device"] += weights
        counts["host waits"] += layers if state_is_away else 1  # The host computes each window, or the device does.
    if state_is_away and not weights_are_away:
        counts["pinned bytes"] += STAGED_WINDOWS * part
    if state_is_away and not run.stage:  # The gradients stay on the device until the update.
        counts["pinned bytes"] += STAGED_WINDOWS * part
        counts["bytes to host"] += weights

    # For each unit, two kernels take a reduction's sum of squares, and one updates.
    counts["kernels"] = layers * (2 * reductions + (not state_is_away))
    if not run.stage:
        counts["kernels"] += layers  # It turns the ranks' sum into their mean.
    for_a_unit = run.micro_batches - reductions  # Gradients that wait for a reduction are summed locally.
    if run.stage:
        for_a_unit += reductions  # Its sum of squares is zeroed.
    if run.stage and not state_is_away:
        for_a_unit += 1  # Its range of the gradient is made anew.
    counts["launches"] = layers * for_a_unit + OTHER_LAUNCHES[run.micro_batches]
    return counts


@gpus.case(stage=STAGES, offload=["none", "optimizer"], layers_and_micro_batches=[(3, 1), (5, 3)])
@gpus.case(stage=[3], offload=["param", "both"], layers_and_micro_batches=[(3, 1), (5, 3)])
def a_step_costs_what_the_formulas_say(stage, offload, layers_and_micro_batches):
    run = Run(stage, offload, *layers_and_micro_batches)
    found, wanted = ({key: counts[key] for key in KEYS} for counts in (measured(run), expected(run)))
    assert found == wanted, f"found {found}, expected {wanted}"


@gpus.case(optimizer=["Lamb", "Muon"])
def state_that_travels_is_pinned_and_the_host_runs_ahead_of_it(optimizer):
    run = Run(3, "optimizer")
    counts = measured(run, optimizer=optimizer)
    in_fp32 = 2.5 if optimizer == "Lamb" else 1.5  # The moments, and the lower half of a master.
    assert counts["pinned bytes"] == run.layers * PART * (1 + 2 * in_fp32)
    assert counts["pageable bytes"] == 0
    assert counts["host waits"] == (4 if optimizer == "Lamb" else 3)  # Gradients, the norm, and the end of each walk.


@gpus.case()
def replicas_of_offloaded_gradients_are_averaged_with_one_more_wait():
    run = Run(3, "both")
    assert measured(run, mics_shard_size=1)["host waits"] == expected(run)["host waits"] + 1


test_device_counts = gpus.test()


@pytest.mark.parametrize("offload", ["optimizer", "both"])
def test_the_plan_counts_what_a_step_pins(offload):
    run = Run(3, offload)
    rows = plan(run.model(), inputs=torch.ones(1, SIDE), ranks=2, memory="1GB", config=run.config()).rows
    rows = [row for row in rows if (row.offload_param == "cpu") == (offload == "both") and not row.disk_bytes]
    assert rows
    for row in rows:
        assert row.pinned_bytes == expected(run._replace(stage=row.stage))["pinned bytes"]
        unpinned = run.layers * PART * 5 * (1 if row.stage else 2)  # Two moments, and the lower half of a master.
        assert row.host_bytes == row.pinned_bytes + unpinned


@pytest.mark.parametrize(("optimizer", "pin_memory"), [("Lamb", True), ("Muon", True), ("AdamW", False)])
def test_the_plan_pins_all_state_that_travels_and_none_unasked(optimizer, pin_memory):
    settings = (run := Run(3, "both")).config(optimizer)
    for name in OFFLOADS["both"]:
        settings["zero_optimization"][name]["pin_memory"] = pin_memory
    row = plan(run.model(), inputs=torch.ones(1, SIDE), ranks=2, memory="1GB", config=settings).rows[-1]
    assert row.pinned_bytes == row.host_bytes * pin_memory and row.host_bytes
