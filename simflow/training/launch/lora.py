"""LoRA's rank and targets, which PEFT, LLaMA-Factory and MindSpeed spell in much the same way."""

from simflow.training.launch.flags import Draft
from simflow.training.options import LoraTarget

_MODULES = {
    "q": "q_proj wq",
    "k": "k_proj wk",
    "v": "v_proj wv",
    "q k v": "linear_qkv query_key_value qkv_proj c_attn w_pack wqkv",
    "o": "o_proj out_proj linear_proj dense wo",
    "gate": "gate_proj",
    "up": "up_proj fc1 c_fc",
    "gate up": "linear_fc1 dense_h_to_4h gate_up_proj",
    "down": "down_proj linear_fc2 dense_4h_to_h fc2",
    "o down": "c_proj",
    "q k v o gate up down": "all all-linear",
}
_TARGETS = {name: targets.split() for targets, names in _MODULES.items() for name in names.split()}
_TARGET_FLAGS = ("lora-target", "lora-target-modules", "target-modules")
_PEFT_RANK = 8


def read_lora(draft: Draft, usual_rank: int | None = None, usual_targets: str = "all") -> None:
    """For a job that is known to use LoRA. With no `usual_rank`, the program's is not known."""
    flags = draft.flags
    draft.count("lora_rank", "lora-rank", "lora-r")
    if usual_rank is None and draft.value("lora_rank") is None:
        draft.request.warnings.append(f"LoRA's rank is taken to be {_PEFT_RANK} (--lora-rank).")
    draft.assume(lora_rank=usual_rank or _PEFT_RANK)
    modules = flags.words(*_TARGET_FLAGS) or usual_targets.split()
    names = [module.rpartition(".")[2].lower() for module in modules]
    if set(names) - _TARGETS.keys():
        draft.skip(next(name for name in _TARGET_FLAGS if name in flags), with_value=True)
    chosen = {target for name in names for target in _TARGETS.get(name, ())}
    if 0 < len(chosen) < len(LoraTarget):
        draft.state(lora_targets=tuple(target for target in LoraTarget if target in chosen))
