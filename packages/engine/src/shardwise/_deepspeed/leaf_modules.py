"""Modules that stage 3 gathers as one."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from shardwise_zero_partition import keep_together


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Sequence[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Before `initialize`: never split modules of these classes into several gathers. Results do not depend on it.

    Args:
        model: Its submodules are searched.
        leaf_module_classes: Classes, or their names. Subclasses match too.
        raise_if_not_found: Whether a model without such a module is an error.

    Returns:
        The modules that matched.

    Raises:
        ValueError: None matched.
    """
    return _mark_leaves(model, leaf_module_classes, True, raise_if_not_found)


def unset_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Sequence[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Undo `set_z3_leaf_modules`, with the same arguments and result."""
    return _mark_leaves(model, leaf_module_classes, False, raise_if_not_found)


def _mark_leaves(model: nn.Module, classes: Sequence[type | str], flag: bool, must_exist: bool) -> list[nn.Module]:
    def matches(module: nn.Module) -> bool:
        kinds = type(module).__mro__
        names = [name for kind in kinds for name in (kind.__name__, f"{kind.__module__}.{kind.__name__}")]
        return any(given in kinds or given in names for given in classes)

    found = [module for module in model.modules() if matches(module)]
    if must_exist and not found:
        raise ValueError(f"The model has no module of the classes {list(classes)}. Check them against print(model).")
    for module in found:
        keep_together(module, flag)
    return found
