"""The keys and file names in DeepSpeed's ZeRO checkpoints, for programs that read those files themselves.

Shardwise's own checkpoints have another format. `utils.zero_to_fp32` reads both.
"""

# Parts of file names.
MODEL_FILE_PREFIX = "mp_rank_"
MODEL_FILE_SUFFIX = "_model_states.pt"
LAYER_FILE_PREFIX = "layer_"
ZERO_FILE_PREFIX = "zero_pp_rank_"
BF16_ZERO_FILE_PREFIX = f"bf16_{ZERO_FILE_PREFIX}"
FP16_ZERO_FILE_PREFIX = f"fp16_{ZERO_FILE_PREFIX}"
OPTIM_FILE_SUFFIX = "_optim_states.pt"

# Keys in a model file.
BUFFER_NAMES = "buffer_names"
DS_VERSION = "ds_version"
FROZEN_PARAM_FRAGMENTS = "frozen_param_fragments"
FROZEN_PARAM_SHAPES = "frozen_param_shapes"
PARAM_SHAPES = "param_shapes"

# Keys in an optimizer file, and in the first of them.
OPTIMIZER_STATE_DICT = "optimizer_state_dict"
BASE_OPTIMIZER_STATE = "base_optimizer_state"
BASE_OPTIMIZER_STATE_STEP = "base_optimizer_state_step"
CLIP_GRAD = "clip_grad"
FP32_FLAT_GROUPS = "fp32_flat_groups"
FP32_GROUPS = "fp32_groups"
GROUP_PADDINGS = "group_paddings"
LOSS_SCALER = "loss_scaler"
PARAM_ALIGNMENT_PADDINGS = "param_alignment_paddings"
PARAM_GROUPS = "param_groups"
PARAM_SLICE_MAPPINGS = "param_slice_mappings"
PARTITION_COUNT = "partition_count"
SINGLE_PARTITION_OF_FP32_GROUPS = "single_partition_of_fp32_groups"
ZERO_STAGE = "zero_stage"

# Of a universal checkpoint.
CAT_DIM = "cat_dim"
FP32_WEIGHT_KEY = "fp32"
PARAM = "param"
UNIVERSAL_CHECKPOINT_INFO = "universal_checkpoint_info"
