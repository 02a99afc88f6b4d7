"""A model's options from a Hugging Face config.json."""

from simflow.training.launch.hf_config.shape import config_options

__all__ = ["config_options"]
