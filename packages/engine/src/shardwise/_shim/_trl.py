"""What TRL reaches for inside an engine, to take DeepSpeed's hooks off a gathered model while it generates."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn


class NoHooks(nn.Module):
    """There is nothing to take off: inside `GatheredParameters`, our hooks neither gather nor release."""

    def __init__(self) -> None:
        super().__init__()
        self.forward_hooks: list[object] = []
        self.backward_hooks: list[object] = []

    @property
    def module(self) -> NoHooks:
        """TRL goes through its parameters only to clear the hooks' records."""
        return self

    def ds_external_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        return iter(())

    def _register_deepspeed_module(self, module: nn.Module) -> None:
        """Nothing was taken off, so nothing is put back."""
