"""A small transformer that predicts the next byte, for the examples that need no download."""

import torch
from torch import nn


class ByteModel(nn.Module):
    def __init__(self, seq_len: int, width: int = 64, layers: int = 2) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Embedding(seq_len, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0.1, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Linear(width, 256)

    def forward(self, block: torch.Tensor) -> torch.Tensor:
        """The loss on a batch of blocks."""
        inputs, targets = block[:, :-1], block[:, 1:]
        mask = nn.Transformer.generate_square_subsequent_mask(inputs.shape[1], block.device)
        hidden = self.tokens(inputs) + self.positions(torch.arange(inputs.shape[1], device=block.device))
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1).float(), targets.flatten())
