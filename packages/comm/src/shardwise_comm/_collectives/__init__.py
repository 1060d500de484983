"""All-gather, reduce-scatter and all-reduce, through NCCL, gloo or shared memory."""
