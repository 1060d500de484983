"""`deepspeed.launcher.runner`, from which `accelerate launch` takes the name of the file of variables for all nodes."""

import os

DEEPSPEED_ENVIRONMENT_NAME = os.environ.get("DS_ENV_FILE", ".deepspeed_env")
