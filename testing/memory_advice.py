"""Do what the note on an out-of-memory error says."""

import copy
import functools
import json
import re


def named_change(advice):
    found = re.search(r"The smallest change that fits: (.*)\. It needs", advice)
    assert found, f"no change was named: {advice}"
    return found[1]


def following(advice, settings):
    changed = copy.deepcopy(settings)
    for change in named_change(advice).split(", "):
        path, _, value = change.partition("=")
        *sections, key = path.split(".")
        functools.reduce(lambda section, name: section.setdefault(name, {}), sections, changed)[key] = json.loads(value)
    return changed
