"""The demo's model: an ordinary GPT over bytes, which knows nothing of sharding."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY = 256
CONTEXT = 64
_WIDTH = 128
_HEADS = 4
_LAYERS = 4


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_in = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH))
        self.attention_out = nn.Linear(_WIDTH, _WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 4 * _WIDTH), nn.GELU(), nn.Linear(4 * _WIDTH, _WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.attention_in(x).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


class ByteGPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bytes = nn.Embedding(VOCABULARY, _WIDTH)
        self.positions = nn.Embedding(CONTEXT, _WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(_LAYERS)))
        self.norm = nn.LayerNorm(_WIDTH)
        self.head = nn.Linear(_WIDTH, VOCABULARY, bias=False)
        for embedding in (self.bytes, self.positions):
            nn.init.normal_(embedding.weight, std=0.1)  # The default of 1 would drown what the blocks add.

    def forward(self, tokens: Tensor) -> Tensor:
        """The logits of the next byte at each position."""
        x = self.bytes(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        logits: Tensor = self.head(self.norm(self.blocks(x)))
        return logits
