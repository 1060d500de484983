"""`deepspeed.launcher.runner`, from which `accelerate launch` takes the name of the file of variables for all nodes."""

import os
import runpy
import sys

DEEPSPEED_ENVIRONMENT_NAME = os.environ.get("DS_ENV_FILE", ".deepspeed_env")

if __name__ == "__main__":  # Another way to write the `deepspeed` command.
    sys.argv.insert(1, "run")
    runpy.run_module("shardwise", run_name="__main__")
