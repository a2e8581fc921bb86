"""Lays a batch of pictures or clips out as one, as torch's writer and W&B's SDK both do."""

import torch


def tiled(batch: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """Tiles a batch (N, ..., H, W) into one picture of `rows` by `columns`, on the batch's own device."""
    padded = torch.cat([batch, batch.new_zeros(rows * columns - len(batch), *batch.shape[1:])])
    return torch.cat([torch.cat(row.unbind(), -1) for row in padded.split(columns)], -2)


def side_by_side(clips: torch.Tensor) -> torch.Tensor:
    """Tiles a batch of clips (N, T, C, H, W) into one clip, in a grid whose sides are powers of two."""
    rows = 2 ** ((len(clips).bit_length() - 1) // 2)
    return tiled(clips, rows, 2 ** (len(clips) - 1).bit_length() // rows)


def in_rows_of_eight(batch: torch.Tensor) -> torch.Tensor:
    columns = min(len(batch), 8)
    return tiled(batch, -(-len(batch) // columns), columns)
