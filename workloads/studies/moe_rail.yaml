# Rail against non-rail for an MoE model, on 1,024 H100s. See docs/studies.md.
spec:
  model: deepseek-v3
  gpu_type: H100
  gpus: 1024
  pp: 16
  ep: 64
  zero: 1
  seq: 4096
  global_batch: 4096
  dispatcher: alltoall
  stack: tuned
  recompute: full
  switch_ports: 64

products:
  - {oversubscription: [1, 4], family: [rail, non-rail]}
