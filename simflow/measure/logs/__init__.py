"""Reads the logs of nccl-tests and of Megatron."""
