"""Between the data of a `PackedSequence` and the padded batch that our layers take."""

from typing import Any

import numpy as np


class Rows:
    """Without `batch_sizes` the data is a batch already, and passes through."""

    def __init__(self, batch_sizes: Any, total: int) -> None:
        self.lengths = None
        if batch_sizes is not None:
            counts = batch_sizes.numpy()
            if counts.sum() != total or (np.diff(counts, append=0) > 0).any():
                raise ValueError(
                    f"batch_sizes = {counts} must never rise, and must add up to the {total} rows"
                )
            self._is_step = np.arange(counts[0]) < counts[:, None]
            self.lengths = self._is_step.sum(0)

    def padded(self, data: Any) -> Any:
        if self.lengths is None or data is None:
            return data
        batch = np.empty((*self._is_step.shape, *data.shape[1:]), data.dtype)  # padding is not read
        batch[self._is_step] = data
        return batch

    def packed(self, batch: np.ndarray) -> np.ndarray:
        return batch if self.lengths is None else batch[self._is_step]
