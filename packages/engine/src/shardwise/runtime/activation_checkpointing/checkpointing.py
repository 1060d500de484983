"""Another name of the module `checkpointing`, so that a program that patches one has patched both."""

import sys

from shardwise import checkpointing

sys.modules[__name__] = checkpointing
