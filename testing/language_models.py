"""Tiny causal models of Transformers, and plain PyTorch's weights after training one on the batches of all ranks."""

import torch

from scenario import ADAM, rank_and_world

WORDS = 256
SIZES = {"vocab_size": WORDS, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}


def causal_model(family="llama", **changes):
    import transformers

    torch.manual_seed(0)
    sizes = SIZES | ({"bos_token_id": 0, "eos_token_id": 0} if family == "gpt2" else DECODER)
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes | changes))


def text(rank, step, tokens=None, words=WORDS):
    """By default each rank and step has another length, with more tokens than one tile of the loss."""
    generator = torch.Generator().manual_seed(31 * step + rank)
    ids = torch.randint(1, words, (2, tokens or 70 + 45 * rank + 7 * step), generator=generator)
    labels = ids.clone()
    labels[0, :9] = -100
    return {"input_ids": ids, "labels": labels}


def own_loss(call, batch):
    return call(**batch).loss


def train_alone(model, loss_of=own_loss, steps=2, batches=text, ranks=None):
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    ranks = ranks or rank_and_world()[1]
    for step in range(steps):
        for rank in range(ranks):
            torch.manual_seed(100 * step + rank)
            (loss_of(model, batches(rank, step)) / ranks).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def train_engine(engine, loss_of=own_loss, steps=2, batches=text):
    rank = engine.get_data_parallel_rank()
    for step in range(steps):
        torch.manual_seed(100 * step + rank)
        engine.backward(loss_of(engine, {key: each.to(engine.device) for key, each in batches(rank, step).items()}))
        engine.step()
    return engine
