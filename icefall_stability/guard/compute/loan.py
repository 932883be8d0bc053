"""Give ``loss_fn`` the batch's own memory, for as long as it leaves that unchanged.

A copy of every batch would unpin it and keep a GPU waiting.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..data.batch import map_tensors


class Lender:
    """A retry or an audit needs the batch as it came. So the first batch is given as a copy, and a
    ``loss_fn`` that has edited any batch gets copies from then on."""

    def __init__(self) -> None:
        self._copies = False
        self._is_first = True
        self._lent: list[tuple[Tensor, Tensor, int]] = []
        """Each tensor of the batch, what ``loss_fn`` got for it, and the version of that."""

    def lend(self, batch: Any) -> Any:
        """The batch in containers of its own. Call :meth:`check` after the pass."""
        self._lent = []
        return map_tensors(batch, torch.clone if self._copies else self._lend)

    def check(self) -> None:
        """See whether the pass has edited what it was lent."""
        for tensor, given, version in self._lent:
            # An edit through numpy or ``.data`` leaves the version alone, so the copy is compared.
            differs = self._is_first and not (given.is_sparse or torch.equal(tensor, given))
            self._copies |= differs or given._version != version
        self._is_first, self._lent = False, []

    def _lend(self, tensor: Tensor) -> Tensor:
        given = tensor.clone() if self._is_first or tensor.is_inference() else tensor
        self._lent.append((tensor, given, given._version))
        return given
