"""An argument that all of DeepSpeed's CPU optimizers have."""

import warnings


def note_state_precision(fp32_optimizer_states: bool) -> None:
    if not fp32_optimizer_states:
        warnings.warn("fp32_optimizer_states=False has no effect: optimizer state is kept in fp32.", stacklevel=3)
