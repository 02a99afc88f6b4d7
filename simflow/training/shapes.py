"""A model as a list of layers that may differ."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

from simflow.training.options import Mixer, Mlp, Model

T = TypeVar("T")


class LayerShape(NamedTuple):
    """What may differ from layer to layer. The rest is the model's."""

    mixer: Mixer
    mlp: Mlp
    heads: int
    kv_heads: int
    head_dim: int
    v_dim: int
    ffn: int
    """Of a dense MLP."""
    compression: int
    stays_bf16: bool = False
    """Whether a quantized job leaves it out."""

    def __str__(self) -> str:
        mixer = {Mixer.FULL: "", Mixer.NONE: "", Mixer.MAMBA: "Mamba"}.get(self.mixer, self.mixer)
        mlp = {Mlp.DENSE: "dense", Mlp.MOE: "MoE"}.get(self.mlp, "" if mixer else "attention")
        return " ".join(filter(None, (mixer, mlp, "layer")))


@lru_cache(maxsize=8)  # A search makes thousands of jobs of one model.
def layer_shapes(model: Model) -> list[LayerShape]:
    usual_mixer = Mixer.SPARSE if model.index_topk else Mixer.WINDOW if model.window else Mixer.FULL
    shapes = []
    for layer in range(model.layers):
        mlp = _at(model.mlps, layer, Mlp.MOE if model.experts else Mlp.DENSE)
        head_dim = _at(model.layer_head_dim, layer, model.head_dim)
        shapes.append(
            LayerShape(
                mixer=_at(model.mixers, layer, usual_mixer),
                mlp=Mlp.DENSE if mlp is Mlp.MOE and layer < model.dense_layers else mlp,
                heads=_at(model.layer_heads, layer, model.heads),
                kv_heads=_at(model.layer_kv_heads, layer, model.kv_heads),
                head_dim=head_dim,
                v_dim=head_dim if model.v_dim == model.head_dim else model.v_dim,
                ffn=_at(model.layer_ffn, layer, model.dense_ffn),
                compression=_at(model.layer_compression, layer, 0),
            )
        )
    return shapes


def _at(listed: Sequence[T], layer: int, usual: T) -> T:
    """A list repeats, and a 0 in it is the usual value."""
    return (listed[layer % len(listed)] or usual) if listed else usual
