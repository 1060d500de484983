"""The config's keys, from the tables that validate a config."""

import typing

from api_python import expression

from shardwise._deepspeed.config import Config, optimizers
from shardwise._deepspeed.config.keys import RULES
from shardwise._deepspeed.config.rules import Support
from shardwise._deepspeed.config.spellings import FLAGS, RENAMED
from shardwise._deepspeed.schedules import VALID_LR_SCHEDULES

_OPTIMIZER_PARAMS = {
    "Adam": optimizers._ADAM_KINDS,
    "Lamb": optimizers._LAMB_KINDS,
    "Lion": optimizers._LION_KINDS,
    "Muon": optimizers._MUON_KINDS,
    "OneBit": optimizers._COMPRESSION_PARAMS,
    "any": optimizers._IMPLEMENTATION_HINTS,
}


def describe_config():
    """{"config key" or "config key=value": what becomes of it}"""
    facts = {}
    for path, rule in RULES.items():
        if rule.support is Support.HONOURED:
            facts |= _describe_honoured(path)
            if section := path.rpartition(".")[0]:  # It may have been accepted as a whole before.
                facts.setdefault(section, "accepted")
            if rule.auto:
                facts[f"{path}=auto"] = "choice"
        else:
            support = "refused" if rule.support is Support.REFUSED else "accepted"
            facts |= dict.fromkeys([f"{path}.{member}" for member in rule.members] or [path], support)
    facts |= {old: f"means {new}" for old, new in RENAMED.items()}
    facts |= {old: f"means {new}={value}" for old, (new, value) in FLAGS.items()}
    facts |= {f"scheduler.type={name}": "choice" for name in VALID_LR_SCHEDULES}
    facts |= {f"optimizer.type={name}": "choice" for name in optimizers._OURS if name not in optimizers._UNSUPPORTED}
    for family, names in _OPTIMIZER_PARAMS.items():
        facts |= {f"optimizer.params.{name} of {family}": "accepted" for name in names}
    return {f"config {key}": fact for key, fact in facts.items()}


def _describe_honoured(path):
    *sections, name = path.split(".")
    holder = Config()
    for section in sections:
        holder = getattr(holder, section)
    if holder is None:  # The optimizer and the scheduler have no default.
        return {path: "honoured"}
    facts = {path: f"honoured, default {expression(getattr(holder, name))}"}
    kind = type(holder).model_fields[name].annotation
    if typing.get_origin(kind) is typing.Literal:
        facts |= {f"{path}={choice}": "choice" for choice in typing.get_args(kind)}
    return facts
