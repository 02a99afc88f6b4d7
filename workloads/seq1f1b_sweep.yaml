# The cases of the sweep script in github.com/thunlp/Seq1F1B, and their 1F1B baselines:
#   simflow sweep workloads/seq1f1b_sweep.yaml -o seq1f1b
layout: seq1f1b

spec:
  # What the script's run.sh passes to Megatron.
  gpu_type: A100
  vocab: 32768
  untied_embeddings: true
  positions: rope
  sequence_parallel: true
  zero: 1
  # The script's 30b model, and the layout on which it runs that.
  model_size: 30b
  layers: 64
  hidden: 6144
  heads: 64
  gpus: 64
  tp: 8
  pp: 8
  micro_batch: 1

products:
  - {vpp: [1, 2, 4], micro_batches: [16], seq: [32768, 65536], sp_splits: [4], split_strategy: [uniform_comp]}
  - {vpp: [1, 2, 4], micro_batches: [16], seq: [32768, 65536], sp_splits: [1]}
