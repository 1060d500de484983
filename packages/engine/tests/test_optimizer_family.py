"""The checkpoint format's rule for which optimizer may load the state that another class wrote."""

from types import SimpleNamespace

import pytest
import torch

from shardwise._core.checkpoint.optimizer_state import check_kind
from shardwise._core.wording import Wording


def adamw(**settings):
    return SimpleNamespace(optimizer=torch.optim.AdamW([torch.zeros(1)], **settings), wording=Wording())


@pytest.mark.parametrize("kind", ["Adam", "FusedAdam", "DeepSpeedCPUAdam"])
def test_a_family_shares_its_state_unless_only_the_reader_uses_amsgrad(kind):
    check_kind(adamw(), kind, [{}])
    check_kind(adamw(amsgrad=True), kind, [{"amsgrad": True}])
    with pytest.raises(ValueError, match=f"state of {kind}, and this run's optimizer is AdamW with amsgrad"):
        check_kind(adamw(amsgrad=True), kind, [{}])


@pytest.mark.parametrize("kind", ["Adamax", "FusedLamb", "DeepSpeedCPULion"])
def test_the_state_of_another_family_is_refused(kind):
    with pytest.raises(ValueError, match=f"state of {kind}, and this run's optimizer is AdamW"):
        check_kind(adamw(), kind, [{}])
