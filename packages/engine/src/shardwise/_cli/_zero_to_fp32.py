"""Get a model's fp32 weights out of a checkpoint of Shardwise or DeepSpeed, at any stage and in one process."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from shardwise._cli._checkpoint import plain_messages
from shardwise._cli._usage import Parser, UsageError, say
from shardwise._deepspeed.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict


def main(argv: Sequence[str] | None = None) -> int:
    """Run the converter's command line, by default on `sys.argv`, and return its exit status."""
    parser = Parser(prog="python -m shardwise.utils.zero_to_fp32", description=__doc__)
    parser.add_argument("checkpoint_dir", help="the folder that was given to save_checkpoint")
    parser.add_argument("output_dir", help="a folder for the weights")
    parser.add_argument("--max_shard_size", default="5GB", help="the largest file (default: 5GB)")
    parser.add_argument("--safe_serialization", action="store_true", help="write safetensors")
    parser.add_argument("-t", "--tag", help="the checkpoint's tag (default: the latest)")
    parser.add_argument("--exclude_frozen_parameters", action="store_true", help="leave out frozen weights")
    parser.add_argument("-d", "--debug", action="store_true", help="show the traceback of an error")
    debug = False
    try:
        options = vars(parser.parse(list(sys.argv[1:] if argv is None else argv)))
        debug = options.pop("debug")
        with plain_messages():
            convert_zero_checkpoint_to_fp32_state_dict(**options)
    except UsageError as error:
        if debug:
            raise
        say(f"error: {error}")
        return 2
    return 0
