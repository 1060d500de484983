"""From what the user names to a model and its inputs, with no weights allocated."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
import re
import runpy
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from shardwise._planner.attention import kernel_set_aside
from shardwise._planner.errors import PlanError
from shardwise._planner.inputs import token_inputs
from shardwise._planner.simulation import undisturbed
from shardwise._planner.tracer import Tracer
from shardwise._planner.workload import Workload

ModelSource = nn.Module | Callable[..., Any] | str | os.PathLike[str]
_TASKS = (
    "FOR_IMAGE_TEXT_TO_TEXT_",
    "FOR_CAUSAL_LM_",
    "FOR_SEQ_TO_SEQ_CAUSAL_LM_",
    "FOR_SPEECH_SEQ_2_SEQ_",
    "FOR_MASKED_LM_",
    "",  # The model without a head.
)


def find_workload(source: ModelSource, inputs: Any, batch: int, tokens: int | None) -> Workload:
    built = Workload(source) if isinstance(source, nn.Module) else _build(source, batch, tokens)
    model = built.model
    if not any(param.requires_grad for param in model.parameters()):
        raise PlanError("The model has no trainable parameter, so there is no training to plan.")
    if inputs is not None:
        return Workload(model, inputs)
    inputs, assumed = token_inputs(model, batch, tokens) if built.inputs is None and tokens else (built.inputs, [])
    return Workload(model, inputs, (*built.caveats, *assumed, *_caveats(model, tokens)))


def _caveats(model: nn.Module, tokens: int | None) -> Iterator[str]:
    """What a Hugging Face config says that the simulation would not notice."""
    config = getattr(model, "config", None)
    positions = getattr(config, "max_position_embeddings", None)
    if tokens and isinstance(positions, int) and 0 < positions < tokens:
        yield f"The model's config has {positions:,} positions, so it may refuse a sequence of {tokens:,} tokens."
    if getattr(config, "quantization_config", None) and not getattr(model, "is_quantized", False):
        yield "The model's quantization_config is not simulated: all its weights are counted as trainable floats."


def _build(source: Any, batch: int, tokens: int | None) -> Workload:
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        match = None if os.path.exists(name) else re.fullmatch(r"(.+\.py|[\w.]+):(\w+)", name)
        if match is None:
            with _building(name):
                return Workload(_from_hugging_face(name))
        source = _import_function(*match.groups())
    if not callable(source):
        raise PlanError(f"The model must be a module, a function or a name, and is a {type(source).__name__}.")
    name = getattr(source, "__name__", "The function")
    accepted = inspect.signature(source).parameters
    sizes = {key: size for key, size in {"batch": batch, "tokens": tokens}.items() if key in accepted and size}
    with _building(name):
        built = source(**sizes)
    model, inputs = built if isinstance(built, tuple) and len(built) == 2 else (built, None)
    if not isinstance(model, nn.Module):
        raise PlanError(f"{name} returned a {type(built).__name__}. Return a model, or (model, inputs).")
    if inputs is not None and tokens and "tokens" not in sizes:
        raise PlanError(f"{name} returns its own inputs, so tokens has no effect. Give it an argument `tokens`.")
    if inputs is not None and batch > 1 and "batch" not in sizes:
        return Workload(model, inputs, (f"{name} takes no `batch`, so its inputs stand for a micro-batch of {batch}.",))
    return Workload(model, inputs)


@contextlib.contextmanager
def _building(name: str) -> Iterator[None]:
    try:
        with undisturbed(), torch.device("meta"), Tracer():
            yield
    except Exception as error:
        if isinstance(error, PlanError) and error.__cause__ is not None:
            raise
        raise PlanError(f"Cannot build {name} on the meta device: {type(error).__name__}: {error}") from error


def _import_function(module: str, name: str) -> Any:
    is_file = module.endswith(".py")
    sys.path.insert(0, folder := os.path.dirname(os.path.abspath(module)) if is_file else os.getcwd())
    try:
        names = runpy.run_path(module) if is_file else vars(importlib.import_module(module))
    except Exception as error:
        raise PlanError(f"Cannot import {module}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(folder)
    if not callable(names.get(name)):
        raise PlanError(f"{module} has no function {name}. Name one that returns the model.")
    return names[name]


def _from_hugging_face(name: str) -> nn.Module:
    """Only the model's config is read. Code that comes with a model is never run."""
    try:
        transformers = importlib.import_module("transformers")
    except ImportError as error:
        raise PlanError(
            f"{name} is taken for a Hugging Face model. Install transformers, or give module:function."
        ) from error
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise PlanError(
            f"Cannot read the config of {name}. Give a Hugging Face model's name, a folder with its config.json, or "
            f"module:function. ({cause})"
        ) from error
    wanted = (config.architectures or [""])[0]
    kind = getattr(transformers, wanted, None) or _usual_class(transformers, config, wanted)
    with kernel_set_aside(config):
        model: nn.Module = kind(config)
    return model


def _usual_class(transformers: Any, config: Any, wanted: str) -> Any:
    """For a config that names no class, or one that Transformers no longer has."""
    tasks = list(_TASKS)
    if config.is_encoder_decoder:  # Its class for causal language modelling is the decoder alone.
        tasks.remove("FOR_CAUSAL_LM_")
    if "MaskedLM" in wanted:
        tasks.insert(0, "FOR_MASKED_LM_")
    for task in tasks:
        classes = getattr(transformers, f"MODEL_{task}MAPPING", {})
        if type(config) in classes:
            found = classes[type(config)]
            return found[0] if isinstance(found, tuple | list) else found
    raise PlanError(f"Transformers has no class {wanted or 'for this config'}. Give module:function.")
