"""A micro-batch for a model of which only the length of a sequence is known. It takes no memory."""

from __future__ import annotations

import inspect
import re
from typing import Any

import torch
from torch import Tensor, nn

from shardwise._planner import values
from shardwise._planner.errors import PlanError

_LANGUAGE_HEADS = re.compile("CausalLM|MaskedLM|LMHead|ConditionalGeneration|TokenClassification")
_IMAGES = ("pixel_values", "pixel_values_videos")
_SOUNDS = ("input_features", "input_values")


def token_inputs(model: nn.Module, batch: int, tokens: int) -> tuple[Any, list[str]]:
    """The inputs, and sentences on what had to be assumed."""
    # Asked of the class, since PEFT's wrappers lend the attributes of the model inside.
    inner = next((module for module in model.modules() if hasattr(type(module), "main_input_name")), None)
    if inner is not None:
        made = _Batch(inner, batch, tokens)
        return made.inputs, made.caveats
    if not any(isinstance(module, nn.Embedding) for module in model.modules()):
        raise PlanError("The model has no embedding, so it takes no tokens. Give its inputs instead.")
    return _ids(batch, tokens), []


class _Batch:
    """For a model of Transformers, by the arguments of its `forward` and the sizes in its config."""

    def __init__(self, model: Any, batch: int, tokens: int) -> None:
        self.inputs: dict[str, Any] = {}
        self.caveats: list[str] = []
        self._name = type(model).__name__
        self._config = getattr(model, "config", None)
        self._accepted = inspect.signature(model.forward).parameters
        self._has_language_head = bool(_LANGUAGE_HEADS.search(self._name)) or (
            "labels" in self._accepted and model.get_output_embeddings() is not None
        )
        self._batch = batch
        self._tokens = tokens

        main = model.main_input_name if isinstance(model.main_input_name, str) else model.main_input_name[0]
        others = [name for name in (*_IMAGES, *_SOUNDS) if name in self._accepted]
        placeholder = self._size("image_token_id", "image_token_index", "audio_token_id", "audio_token_index")
        if main in others:
            self._add_signal(main)
        elif others and (not placeholder or self._accepted[others[0]].default is inspect.Parameter.empty):
            self._add_signal(others[0])
        elif others:
            self.caveats.append("The plan counts text alone. To count images or sound, give the model's inputs.")
        if main == "input_ids" and ("input_ids" in self._accepted or not self.inputs):
            self._add_text(["input_ids", "decoder_input_ids"])
        elif self.inputs:
            self._add_text([name for name in ("input_ids", "decoder_input_ids") if name in self._accepted])
        else:
            raise PlanError(f"{self._name} takes {main}, which cannot be made from tokens. Give its inputs instead.")
        if "return_loss" in self._accepted:
            self.inputs["return_loss"] = True

    def _add_text(self, names: list[str]) -> None:
        if not names:
            return
        length = self._tokens
        most = self._size("max_target_positions", "max_position_embeddings", within="text_config")
        if self.inputs and most and most < length:  # A caption or a transcript, whose positions are a table.
            self.caveats.append(f"The model takes at most {most:,} tokens, so the plan counts that many.")
            length = most
        ids = _ids(self._batch, length)
        has_decoder = "decoder_input_ids" in self._accepted and (
            self._size("is_encoder_decoder") or "input_ids" not in names
        )
        self.inputs.update({name: ids for name in names if name == "input_ids" or has_decoder})
        if self._has_language_head:
            self.inputs["labels"] = ids

    def _add_signal(self, name: str) -> None:
        sizes = self._image() if name in _IMAGES else self._sound(name)
        if not all(sizes):
            raise PlanError(f"The config of {self._name} does not tell the size of {name}. Give its inputs instead.")
        shape = (self._batch, *sizes)
        self.inputs[name] = _filled(shape, torch.float32)
        self.caveats.append(f"The plan counts {name} of shape {shape}. For another, give the model's inputs.")

    def _image(self) -> tuple[int, ...]:
        def size(*names: str) -> Any:
            return self._size(*names, within="vision_config encoder backbone_config")

        side = size("image_size", "crop_size") or 224  # What convolutional models, which take any, are trained on.
        frames = size("num_frames", "frames_per_clip")
        image = (size("num_channels", "in_chans") or 3, *((side, side) if isinstance(side, int) else side))
        return (frames, *image) if frames else image

    def _sound(self, name: str) -> tuple[int, ...]:
        """Where the length is free, the encoder sees one frame for each token."""

        def size(*names: str) -> Any:
            return self._size(*names, within="audio_config encoder_config encoder")

        if name == "input_values" and (samples := size("inputs_to_logits_ratio")):
            return ((self._tokens + 1) * samples,)
        features = size("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim")
        if name == "input_values":
            return (size("max_length"), features) if features else (0,)
        if size("num_mel_bins") and (positions := size("max_source_positions")):
            return features, 2 * positions  # Whisper's encoder, which others borrow, takes just this.
        return self._tokens * (size("subsampling_factor") or 1), features

    def _size(self, *names: str, within: str = "") -> Any:
        """The first that is set, in these parts of the config or else in the whole."""
        configs = [*(getattr(self._config, part, None) for part in within.split()), self._config]
        return next(filter(None, (getattr(config, name, None) for config in configs for name in names)), None)


def _ids(batch: int, tokens: int) -> Tensor:
    return _filled((batch, tokens), torch.int64)


def _filled(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """With ones, since 0 is often the padding."""
    return values.stand_in(torch.ones((), dtype=dtype, device="cpu").expand(shape))
