# Tunes DCQCN for an all-to-all on 16 H100s under four leaves. See docs/studies.md.
spec:
  collective: alltoall
  size: 64M
  gpu_type: H100
  gpus: 16
  gpus_per_server: 4
  family: non-rail
  switch_ports: 8
  nic_kind: roce
  engine: packets
  conf: ../dcqcn.conf

products:
  - {name: fair shares, engine: streams, conf: null}
  - {name: stock}
  - {name: larger rises, RATE_AI: 200Mb/s, RATE_HAI: 2Gb/s}
  - {name: earlier rises, RP_TIMER: [300, 55]}
  - {name: fewer cuts, RATE_DECREASE_INTERVAL: 50}
  - {name: both, RP_TIMER: 55, RATE_DECREASE_INTERVAL: 50}
  - {name: later marks, KMIN_MAP: 3200, KMAX_MAP: 12800}
