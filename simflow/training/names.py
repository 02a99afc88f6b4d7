"""The vocabularies of a training job."""

from simflow.names import Name


class Norm(Name):
    LAYER = "layer"
    RMS = "rms"


class Positions(Name):
    LEARNED = "learned"
    ROPE = "rope"
    ALIBI = "alibi"


class ContextAlgorithm(Name):
    RING = "ring"
    ULYSSES = "ulysses"
    HYBRID = "hybrid"
    ALLGATHER = "allgather"


class Dispatcher(Name):
    ALLTOALL = "alltoall"
    ALLGATHER = "allgather"
    ALLTOALL_SEQ = "alltoall-seq"
    DEEPEP = "deepep"


class PipelineSchedule(Name):
    GPIPE = "gpipe"
    ONE_F_ONE_B = "1f1b"
    INTERLEAVED = "interleaved"
    SEQ1F1B = "seq1f1b"
    ZB_1P = "zb-1p"
    ZB_2P = "zb-2p"

    @property
    def is_zero_bubble(self) -> bool:
        return self in (PipelineSchedule.ZB_1P, PipelineSchedule.ZB_2P)

    def most_stored(self, stages: int) -> int:
        """How many forward passes a stage may hold under a zero-bubble schedule."""
        return stages * (2 if self is PipelineSchedule.ZB_2P else 1)


class SplitStrategy(Name):
    AVERAGE = "average"
    UNIFORM_COMP = "uniform_comp"


class Sharding(Name):
    """Whose code reduces the gradients and shards the state."""

    MEGATRON = "megatron"
    DEEPSPEED = "deepspeed"
    FSDP = "fsdp"


class Recompute(Name):
    NONE = "none"
    SELECTIVE = "selective"
    FULL = "full"


class Attention(Name):
    FLASH = "flash"
    UNFUSED = "unfused"


class Precision(Name):
    BF16 = "bf16"
    FP16 = "fp16"
    FP8 = "fp8"


class Stack(Name):
    """Plain PyTorch; Megatron's own kernels or a compiler; Transformer Engine."""

    EAGER = "eager"
    FUSED = "fused"
    TUNED = "tuned"
