# Rail-only against rail-optimised: a dense and a MoE job on 16,384 H100s, at the paper's prices.
spec:
  gpus: 16384
  switch_ports: 64
  fill_ports: true
  family: [rail, rail-only]
  routing: [ecmp, adaptive]
  prices: rail_only_prices.toml
  pp: 16
  zero: 1
products:
  - {model: llama3-405b, tp: 8, cp: 2, sequence_parallel: true, seq: 8192, global_batch: 2048}
  - {model: deepseek-v3, ep: 64, recompute: full, seq: 4096, global_batch: 32768}
