"""Modules that stage 3 gathers as one."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import nn

from shardwise_zero_partition import is_kept_together, keep_together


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


def set_z3_leaf_modules_by_name(
    model: nn.Module, module_names: Sequence[str], flag: bool = True, raise_if_not_found: bool = True
) -> tuple[list[nn.Module], list[str]]:
    """`set_z3_leaf_modules` for the modules that have these names in `model.named_modules()`.

    Args:
        model: Its submodules are searched.
        module_names: Whole dotted names.
        flag: False takes the mark off.
        raise_if_not_found: Whether a name that matches nothing is an error.

    Returns:
        The modules that matched, and the names that matched nothing.

    Raises:
        ValueError: A name matched nothing.
    """
    return _mark_named(model, module_names, str.__eq__, flag, raise_if_not_found)


def set_z3_leaf_modules_by_suffix(
    model: nn.Module, module_name_suffixes: Sequence[str], flag: bool = True, raise_if_not_found: bool = True
) -> tuple[list[nn.Module], list[str]]:
    """`set_z3_leaf_modules_by_name` for all names that end in one of these."""
    return _mark_named(model, module_name_suffixes, str.endswith, flag, raise_if_not_found)


def set_z3_leaf_module(model: nn.Module, flag: bool) -> None:
    """Mark this one module, or take its mark off."""
    keep_together(model, flag)


def z3_leaf_module(model: nn.Module) -> bool:
    """Whether this module is marked."""
    return is_kept_together(model)


def get_z3_leaf_modules(model: nn.Module) -> list[nn.Module]:
    """The marked modules of a model, which may be among them."""
    return list(filter(is_kept_together, model.modules()))


def _mark_named(
    model: nn.Module, patterns: Sequence[str], matches: Callable[[str, str], bool], flag: bool, must_exist: bool
) -> tuple[list[nn.Module], list[str]]:
    if isinstance(patterns, str):
        raise TypeError(f"Leaf modules are named by a list. Write [{patterns!r}].")
    named = list(model.named_modules())
    found = {pattern: [module for name, module in named if matches(name, pattern)] for pattern in patterns}
    unmatched = [pattern for pattern, modules in found.items() if not modules]
    if must_exist and unmatched:
        raise ValueError(f"No module of the model matches {unmatched}. Check them against model.named_modules().")
    marked = list(dict.fromkeys(module for modules in found.values() for module in modules))
    for module in marked:
        keep_together(module, flag)
    return marked, unmatched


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
