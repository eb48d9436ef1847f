"""Between the data of a `PackedSequence` and the padded batch that our layers take."""

from typing import Any

import numpy as np


class Rows:
    """Without `batch_sizes` the data is a batch already, and passes through."""

    def __init__(self, batch_sizes: Any, total: int, lengths: Any) -> None:
        self.lengths, self._is_packed = lengths, batch_sizes is not None
        if self._is_packed:
            counts = batch_sizes.numpy()
            if counts.sum() != total or (np.diff(counts, append=0) > 0).any():
                raise ValueError(
                    f"batch_sizes = {counts} must never rise, and must add up to the {total} rows"
                )
            self._is_step = np.arange(counts[0]) < counts[:, None]
            self.lengths = self._is_step.sum(0)

    def padded(self, data: Any) -> Any:
        if not self._is_packed or data is None:
            return data
        batch = np.empty((*self._is_step.shape, *data.shape[1:]), data.dtype)  # padding is not read
        batch[self._is_step] = data
        return batch

    def packed(self, batch: np.ndarray) -> np.ndarray:
        return batch[self._is_step] if self._is_packed else batch
