"""What a model has in place of a module that is in another stage."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from shardwise_comm import connect


class StandIn(nn.Module):
    """It answers for the module's attributes, since the code around a layer reads those.

    Of its tensors it keeps only the `tied`, so that these have the names that they have in the whole model.
    """

    def __init__(self, module: nn.Module, answer: Callable[..., Any], tied: Collection[Tensor]) -> None:
        super().__init__()
        self.training = module.training
        self._answer = answer
        for path, param in module.named_parameters(remove_duplicate=False):
            if param in tied:
                _register(self, path, param)
        vars(self)["_absent"] = module  # No child.
        self.register_load_state_dict_pre_hook(_skip_absent)  # type: ignore[no-untyped-call]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._answer(args, kwargs)

    def extra_repr(self) -> str:
        return f"for a {type(vars(self)['_absent']).__name__} of another stage"

    def __getattr__(self, name: str) -> Any:
        with contextlib.suppress(AttributeError):
            return super().__getattr__(name)
        if name.startswith("_") or name in ("base_layer", "reset_parameters") or "_absent" not in vars(self):
            raise AttributeError(f"{name} belongs to a module of another stage of the pipeline.")
        return getattr(vars(self)["_absent"], name)


class LayerStandIn(StandIn):
    """It runs no hooks, since what it gives has been through those of the layer itself."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)


class Absent:
    """In place of a tensor of another stage. It says what that is like, and refuses to be computed with."""

    def __init__(self, name: str, tensor: Tensor, stage: int, neighbour: nn.Module) -> None:
        self.shape = tensor.shape
        self.ndim = tensor.ndim
        self.requires_grad = tensor.requires_grad
        self._dtype = tensor.dtype
        self._neighbour = neighbour
        self._problem = (
            f"{name} cannot be split from the code that reads it: only stage {stage} of the pipeline has it. "
            "Leave its module out of the pp_plan, so that every stage holds it."
        )

    @property
    def device(self) -> torch.device:
        return connect().device

    @property
    def dtype(self) -> torch.dtype:
        """The model may have been cast since."""
        dtypes = (param.dtype for param in self._neighbour.parameters() if param.is_floating_point())
        return next(dtypes, self._dtype) if self._dtype.is_floating_point else self._dtype

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        raise ValueError(self._problem)

    def __getitem__(self, index: object) -> NoReturn:
        raise ValueError(self._problem)

    @classmethod
    def __torch_function__(cls, func: object, types: object, args: Any = (), kwargs: Any = None) -> NoReturn:
        given = [*args, *(kwargs or {}).values()]
        given += [each for some in given if isinstance(some, list | tuple) for each in some]
        raise ValueError(next(each for each in given if isinstance(each, cls))._problem)  # noqa: SLF001


def empty_out(module: nn.Module, name: str, stage: int, model: nn.Module) -> None:
    """Take the tensors out of a module that `model` no longer has. Those of its parts that it has too stay."""
    kept = set(model.modules())
    for path, part in module.named_modules(prefix=name):
        if part not in kept:
            own = [*part.named_parameters(recurse=False, remove_duplicate=False), *part.named_buffers(recurse=False)]
            for key, tensor in own:
                delattr(part, key)
                vars(part)[key] = Absent(f"{path}.{key}", tensor, stage, model)


def _register(root: nn.Module, path: str, param: nn.Parameter) -> None:
    *parents, name = path.split(".")
    for part in parents:
        if part not in dict(root.named_children()):
            root.add_module(part, nn.Module())
        root = root.get_submodule(part)
    root.register_parameter(name, param)


def _skip_absent(stand_in: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """So the state dict of the whole model loads. torch has made a copy of the dict."""
    own = {prefix + name for name, _ in stand_in.named_parameters(remove_duplicate=False)}
    for key in [key for key in state if key.startswith(prefix) and key not in own]:
        del state[key]
