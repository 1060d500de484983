"""Liger's losses and kernels at stage 3, against one plain process. Triton interprets its kernels on the CPU."""

import os
from unittest import mock

os.environ["TRITON_INTERPRET"] = "1"  # Read as the kernels are defined.

import torch
import transformers
import triton.language as tl
from liger_kernel import chunked_loss
from liger_kernel.ops import rms_norm
from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss, apply_liger_kernel_to_llama
from torch import nn

from scenario import WIDTH, Scenario, check, check_native
from together import Together

ranks = Together((("deferred", 2),))
WORDS = 16
TARGETS = torch.arange(12).view(4, 3) * 5 % WORDS


def dpo(x, head, teacher, compiled=False):
    loss = chunked_loss.LigerFusedLinearDPOLoss(beta=1.0, compiled=compiled)
    return loss(head.weight, x, TARGETS, head.bias, x.detach(), teacher.weight, teacher.bias)[0]


def orpo(x, head, _):
    return chunked_loss.LigerFusedLinearORPOLoss(compiled=False)(head.weight, x, TARGETS, head.bias)[0]


def kto(x, head, teacher):
    loss = chunked_loss.LigerFusedLinearKTOLoss(beta=1.0, compiled=False, use_ref_model=True)
    liked = torch.tensor([True, False, True, False])
    return loss(x, head.weight, TARGETS, head.bias, liked, x.detach(), teacher.weight, teacher.bias, torch.zeros(1))[0]


def grpo(x, head, teacher):
    loss = chunked_loss.LigerFusedLinearGRPOLoss(compiled=False, loss_type="grpo")
    reference = {"ref_input": x.detach(), "ref_weight": teacher.weight, "ref_bias": teacher.bias}
    return loss(x, head.weight, TARGETS, torch.ones(4, 3), torch.linspace(-1, 2, 4), head.bias, **reference)[0]


def distillation(x, head, teacher):
    loss = chunked_loss.LigerFusedLinearJSDLoss(compiled=False, chunk_size=6)
    x = x.flatten(0, 1)
    return loss(x, head.weight, x.detach(), teacher.weight, TARGETS.flatten(), head.bias, teacher.bias)


def cross_entropy(x, head, _):
    return LigerFusedLinearCrossEntropyLoss()(head.weight, x.flatten(0, 1), TARGETS.flatten(), head.bias)


def with_loss(read, inside):
    class Headed(Scenario):
        steps = 2

        def __init__(self):
            super().__init__()
            self.head = nn.Linear(WIDTH, WORDS)
            self.teacher = nn.Linear(WIDTH, WORDS).requires_grad_(False)

        def forward(self, x):
            x = super().forward(torch.stack([x, -x, x.flip(0)], 1))
            return read(x, self.head, self.teacher) if inside else x

        def loss(self, call, x, rank, step):
            return call(x) if inside else read(call(x), self.head, self.teacher)

    return Headed


@ranks.case(loss=[dpo, orpo, kto, grpo, distillation, cross_entropy], inside=[True, False])
def a_loss_reads_the_head(loss, inside):
    check(with_loss(loss, inside), 3)
    check_native(with_loss(loss, inside), 3)


@ranks.case()
def a_loss_may_compile_itself():
    """As it does by default, but without the minutes that Inductor takes."""
    with torch.compiler.set_stance("default", force_backend="aot_eager"):
        for inside in (True, False):
            check(with_loss(lambda *given: dpo(*given, compiled=True), inside), 3)


class Llama(Scenario):
    steps = 2

    def __init__(self):
        nn.Module.__init__(self)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        self.llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=WORDS, **sizes))
        apply_liger_kernel_to_llama(model=self.llama, swiglu=False)  # The interpreter cannot run that kernel.

    def forward(self, tokens):
        output = self.llama(input_ids=tokens, labels=tokens)
        assert output.logits is None  # The head's own forward has not run.
        return output.loss

    def loss(self, call, x, rank, step):
        return call((x[:1, :4] * 9).long() % WORDS)


@ranks.case()
def a_patched_llama_trains():
    with mock.patch.object(rms_norm, "rsqrt", lambda x: 1 / tl.sqrt(x)):  # Only GPUs have the one that it imports.
        check(Llama, 3)


test_liger = ranks.test()
