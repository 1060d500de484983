"""All that is left of `deepspeed.compression` in DeepSpeed too: the two functions of `helper`."""
