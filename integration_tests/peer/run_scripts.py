"""Run the `case_*` functions of some files in scripts/ on this rank, and save what each returned or raised."""

from __future__ import annotations

import argparse
import importlib
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

SCRIPTS = Path(__file__).with_name("scripts")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["deepspeed", "shardwise"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="+", help="each as script.function")
    options = parser.parse_args()
    if options.library == "shardwise":
        importlib.import_module("shardwise").replace_deepspeed()
    deepspeed = importlib.import_module("deepspeed")
    deepspeed.init_distributed("gloo")
    sys.path.insert(0, str(SCRIPTS))
    found = {}
    for case in options.cases:
        script, function = case.split(".")
        torch.manual_seed(0)
        try:
            found[case] = {"result": getattr(importlib.import_module(script), function)()}
        except Exception:
            found[case] = {"error": traceback.format_exc()}
    torch.save(found, options.folder / f"{options.library}{dist.get_rank()}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
