"""The release of DeepSpeed whose interface Shardwise follows. Libraries choose their calls by it."""

version = "0.20.3"
# As in a release of DeepSpeed that was not built from a repository.
git_hash = "unknown"
git_branch = "unknown"
