"""Programs that take a decoder's flags, but train something else."""

import re
from collections.abc import Mapping

from simflow.errors import InputError, quoted
from simflow.files import StrPath
from simflow.training.launch.flags import Flag
from simflow.training.launch.shell.state import known_part

# What is trained: the words in a program's name, and the flags that only such programs take.
_OTHERS = {
    "an encoder, such as BERT": (
        "bert roberta albert electra mlm glue squad ict biencoder",
        "bert-no-binary-head ict-head-size",
    ),
    "an encoder and a decoder, such as T5": (
        "t5 mt5 ul2 bart seq2seq translation summarization",
        "decoder-num-layers",
    ),
    "a model with a retriever": ("retro", "retro-add-retriever retro-project-dir"),
    "a vision, audio or multimodal model": (
        "vision vit dino inpaint image clip vlm vl llava neva multimodal omni mm sora video"
        " diffusion dit speech whisper audio",
        "vision-pretraining vision-model-type vision-backbone-type mm-model freeze-ViT",
    ),
    "by reinforcement learning, which also generates text": ("rl rlhf ppo grpo", "perform-rl-step"),
}
_FOLDERS = ("multimodal", "mimo")  # Megatron's examples, whose program is a plain train.py.
_PATTERNS = ("pattern", "attention-ratio", "mlp-ratio")


def check_program(program: str, flags: Mapping[str, Flag], path: StrPath, line: int) -> None:
    *folders, name = known_part(program).split("/")
    words = set(re.split(r"[^a-z0-9]+", name.lower()))
    if folders[-2:-1] == ["examples"] and folders[-1] in _FOLDERS:
        words.add("multimodal")
    for kind, (names, own_flags) in _OTHERS.items():
        flag = next((flags[each] for each in own_flags.split() if each in flags), None)
        if flag or words & set(names.split()):
            sign = f"a program that takes {flag.shown}" if flag else quoted(name)
            fix = "simflow simulates only the training of decoder-only language models"
            raise InputError(f"{sign} trains {kind}", fix, path, line)
    has_pattern = any(each.startswith("hybrid-") and each.endswith(_PATTERNS) for each in flags)
    if words & {"mamba", "hybrid"} and "num-layers" in flags and not has_pattern:
        cause = f"{quoted(name)} trains a model with Mamba layers, and no flag says which they are"
        raise InputError(cause, "Add --hybrid-layer-pattern to the script", path, line)
