# ECMP against adaptive routing, for 8 GiB on 1,024 H100s placed at random. See docs/studies.md.
spec:
  gpu_type: H100
  gpus: 1024
  switch_ports: 64
  placement: random
  size: 8G

products:
  - {collective: [allgather, allreduce, alltoall], routing: [ecmp, adaptive]}
