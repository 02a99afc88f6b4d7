# What 2:1 oversubscription costs Llama 3 70B on 2,048 H100s. See docs/studies.md.
spec:
  model: llama3-70b
  gpu_type: H100
  gpus: 2048
  tp: 8
  pp: 4
  vpp: 5
  sequence_parallel: true
  tp_overlap: true
  zero: 1
  dp_overlap: true
  stack: tuned
  seq: 8192
  global_batch: 1024

products:
  - {placement: [packed, random], oversubscription: [1, 2]}
