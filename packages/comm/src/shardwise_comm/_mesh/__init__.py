"""Who the ranks are: the start of torch.distributed, groups of ranks, and meshes of groups."""
