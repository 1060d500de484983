"""Turn the rules of a `tp_plan` into cuts and patches, or refuse them."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn

from shardwise_parallel import _styles
from shardwise_parallel._dropout import OWN_HEADS, OwnDropout
from shardwise_parallel._layout import Axis
from shardwise_parallel._plans import Changes, Rule, owners_of, rules_of
from shardwise_parallel._sequence_layers import has_attention_interface, intercept_attention

_EARLIER_NAMES = {"colwise_rep": "colwise_gather_output", "rowwise_rep": "rowwise_split_input"}  # Transformers 4's.
_COLWISE = ("colwise", "colwise_gather_output")
_ROWWISE = ("rowwise", "rowwise_split_input")
_SUMMED = "replicated_with_grad_allreduce"
_OTHERS = ("embedding_rowwise", "mla_kv_a_proj", "replicate", _SUMMED)
_FOLLOWED = "_shardwise_followed"
_QUERIES = ("q_proj", "q_b_proj")
_KEYS_AND_VALUES = ("k_proj", "v_proj")
_SMALLER = "Choose a tensor-parallel size that divides that."
_WITHOUT = "Train it with stage 3 alone, or give the model a tp_plan without it."


class TensorPlanner:
    """Adds to `changes`. It leaves alone the modules in `experts`, and by default the embedding and the head."""

    def __init__(self, axis: Axis, changes: Changes, experts: Collection[nn.Module]) -> None:
        self._axis = axis
        self._changes = changes
        self._experts = experts
        self._entrances: dict[nn.Module, _styles.Entrance] = {}

    def plan(self, model: nn.Module, *, head: bool, embedding: bool) -> None:
        ends = _vocabulary_rules(model, head=head, embedding=embedding)
        if (head or embedding) and not any(ends.values()):
            raise ValueError(
                "The model has no get_output_embeddings() or get_input_embeddings() that says where its vocabulary is. "
                'Name those layers in its tp_plan, as "colwise_gather_output" and "embedding_rowwise".'
            )
        rules = [rule for rule in rules_of(model, "tp_plan") if rule.module not in ends]
        before = len(self._changes.cuts)
        for rule in (*rules, *filter(None, ends.values())):
            if rule.module not in self._experts and rule.style != "replicate":
                if rule.module not in ends:
                    self._changes.split_names.append(rule.name)
                self._add(rule._replace(style=_EARLIER_NAMES.get(rule.style, rule.style)))
        if len(self._changes.cuts) == before:
            raise ValueError(
                f"{type(model).__name__} has no tp_plan that names any of its layers, so tensor parallelism would "
                'split nothing. Give it one, such as model.tp_plan = {"layers.*.up": "colwise", "layers.*.down": '
                '"rowwise"}, or train it with stage 3 alone.'
            )

    def _add(self, rule: Rule) -> None:
        if rule.module is rule.parent:
            rule.refuse("the plan has a rule for this parameter, and only those for modules are known", _WITHOUT)
        if rule.style in (*_COLWISE, *_ROWWISE):
            self._add_linear(rule)
        elif rule.style == "embedding_rowwise":
            self._add_embedding(rule)
        elif rule.style == "mla_kv_a_proj":
            width = _setting(rule, "qk_rope_head_dim") or rule.refuse("it has no qk_rope_head_dim", _WITHOUT)
            self._follow(rule, _styles.SharedRotaryKey(self._axis, width))
        elif rule.style == _SUMMED:
            for module in rule.module.modules():  # PEFT may take its wrapper away later.
                self._patch(module.register_forward_pre_hook, _styles.SumGradients(self._axis))
                if isinstance(module, nn.Dropout):
                    self._patch(setattr, module, "forward", OwnDropout(module, self._axis))
        else:
            known = ", ".join((*_COLWISE, *_ROWWISE, *_OTHERS))
            rule.refuse(f'its style is "{rule.style}", and the known ones are {known}', _WITHOUT)

    def _add_linear(self, rule: Rule) -> None:
        layers = list(_linear_layers(rule))
        if rule.style == "colwise" and self._shares_heads(rule):
            return
        if rule.style == "colwise" and rule.name.rpartition(".")[2] in _QUERIES and has_attention_interface():
            self._patch(setattr, rule.parent, OWN_HEADS, self._axis)
            self._patch(intercept_attention)
        for each in layers:
            layer: Any = each.module
            outputs, inputs = layer.weight.shape
            split = outputs if rule.style in _COLWISE else inputs
            if rule.style in ("colwise", "rowwise") and split % self._axis.size:
                each.refuse(f"the side that is split has {split} features", _SMALLER)
            if rule.style in _COLWISE:
                self._changes.cut(each, "weight", 0, self._axis)
                self._changes.cut(each, "bias", 0, self._axis)
                gathered = None if rule.style == "colwise" else outputs
                self._patch(setattr, layer, "forward", _styles.Colwise(layer, self._entrance(each.parent), gathered))
            else:
                self._changes.cut(each, "weight", 1, self._axis)
                self._patch(setattr, layer, "forward", _styles.Rowwise(layer, self._axis, rule.style != "rowwise"))

    def _shares_heads(self, rule: Rule) -> bool:
        """Refuses to cut through a head of attention. True if the layer stays whole, as it has too few heads."""
        size = self._axis.size
        name = rule.name.rpartition(".")[2]
        width = getattr(rule.parent, "head_dim", None)
        if name in _QUERIES and (heads := _setting(rule, "num_heads", "num_attention_heads")):
            if heads % size:
                rule.refuse(f"it has {heads} heads", _SMALLER)
            return False
        if name not in _KEYS_AND_VALUES or not isinstance(width, int):
            return False
        heads = getattr(getattr(rule.parent, "k_proj", None), "out_features", 0) // width
        if not heads or heads % size == 0:
            return False
        groups = getattr(rule.parent, "num_key_value_groups", None)
        if size % heads or not isinstance(groups, int):
            rule.refuse(f"it has {heads} head(s)", _SMALLER)
        self._follow(rule, _styles.OwnHead(self._axis, heads))
        self._patch(setattr, rule.parent, "num_key_value_groups", groups * heads // size)
        return True

    def _add_embedding(self, rule: Rule) -> None:
        table = rule.module
        if not isinstance(table, nn.Embedding) or "forward" in vars(table) or table.scale_grad_by_freq:
            rule.refuse(f"it is a {type(table).__name__}, and no plain nn.Embedding", "Leave the vocabulary whole.")
        self._changes.cut(rule, "weight", 0, self._axis)
        cut = self._changes.cuts[table.weight]
        padding = -1 if table.padding_idx is None else table.padding_idx - cut.start
        self._patch(setattr, table, "padding_idx", padding if 0 <= padding < cut.length else None)
        self._patch(setattr, table, "forward", _styles.Lookup(table, self._axis, cut.start, cut.length))

    def _follow(self, rule: Rule, hook: object) -> None:
        """Hook a linear map to a layer's output. Under LoRA each term gets it, so that it outlasts a merge."""
        for each in _linear_layers(rule._replace(style="colwise")) if _is_lora(rule.module) else [rule]:
            self._patch(each.module.register_forward_hook, hook, prepend=True)
            self._patch(setattr, each.module, _FOLLOWED, True)

    def _entrance(self, parent: nn.Module) -> _styles.Entrance:
        if parent not in self._entrances:
            self._entrances[parent] = _styles.Entrance(self._axis)
            self._patch(parent.register_forward_hook, self._entrances[parent], always_call=True)
        return self._entrances[parent]

    def _patch(self, call: Any, *args: object, **options: object) -> None:
        self._changes.patches.append(functools.partial(call, *args, **options))


def summed_parameters(model: nn.Module) -> set[Tensor]:
    """Whole parameters of whose gradient each rank has a term."""
    return {param for rule in rules_of(model, "tp_plan") if rule.style == _SUMMED for param in rule.module.parameters()}


def refuse_late_adapters(model: nn.Module) -> None:
    """For a model that is split already. An adapter that came afterwards knows nothing of that."""

    def is_patched(module: nn.Module) -> bool:
        return _FOLLOWED in vars(module) or isinstance(vars(module).get("forward"), _styles.PATCHES)

    for name, module in model.named_modules():
        if not isinstance(base := getattr(module, "base_layer", None), nn.Module) or not is_patched(base):
            continue
        adapters = len(module.lora_A) if _is_lora(module) else 0
        if not adapters or sum(map(is_patched, module.modules())) != 1 + adapters:
            raise ValueError(
                f"{name} got an adapter after it was split. Build the model anew, add its adapters, and then split it."
            )


def _is_lora(module: nn.Module) -> bool:
    return hasattr(module, "lora_A") and hasattr(module, "base_layer")


def _linear_layers(rule: Rule) -> Iterator[Rule]:
    """The layer itself. Of PEFT's LoRA, the base layer and the one factor of each adapter that has the split side."""
    module: Any = rule.module
    if _is_lora(module):
        if getattr(module, "lora_variant", None) or any(getattr(module, "use_dora", {}).values()):
            rule.refuse("it has a variant of LoRA, such as DoRA", "Use plain LoRA, or stage 3 alone.")
        yield from _linear_layers(rule._replace(module=module.base_layer))
        factor = "lora_B" if rule.style in _COLWISE else "lora_A"
        for key, layer in getattr(module, factor).items():
            yield from _linear_layers(rule._replace(name=f"{rule.name}.{factor}.{key}", module=layer, parent=module))
    elif type(module).forward is not nn.Linear.forward or "forward" in vars(module):
        rule.refuse(f"it is a {type(module).__name__}, whose forward is not that of nn.Linear", _WITHOUT)
    else:
        yield rule


def _vocabulary_rules(model: nn.Module, *, head: bool, embedding: bool) -> dict[nn.Module, Rule | None]:
    """For the embeddings and the heads: a rule if they are to be split. A tied pair is split together."""
    names = {module: name for name, module in model.named_modules()}
    rules: dict[nn.Module, Rule | None] = {}
    for _, owner in owners_of(model, "tp_plan"):
        table, output = (_ask(owner, call) for call in ("get_input_embeddings", "get_output_embeddings"))
        is_tied = None not in (table, output) and getattr(table, "weight", 0) is getattr(output, "weight", 1)
        for module, style, is_split in (
            (table, "embedding_rowwise", embedding or (head and is_tied)),
            (output, "colwise_gather_output", head or (embedding and is_tied)),
        ):
            if module in names:
                parent = model.get_submodule(names[module].rpartition(".")[0])
                rules[module] = Rule(names[module], module, style, parent, owner) if is_split else None
    return rules


def _ask(owner: nn.Module, call: str) -> Any:
    try:
        return getattr(owner, call, lambda: None)()
    except NotImplementedError:
        return None


def _setting(rule: Rule, *names: str) -> int | None:
    """A number that the layer's parent has, or the config of a Transformers model."""
    holders = (rule.parent, getattr(rule.parent, "config", None))
    values = (getattr(holder, name, None) for holder in holders for name in names)
    return next((value for value in values if isinstance(value, int)), None)
