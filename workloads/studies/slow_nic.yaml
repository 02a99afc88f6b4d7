# One slow NIC among 16,384 H200s. See docs/studies.md.
spec:
  gpu_type: H200
  gpus: 16384

products:
  - {name: allreduce, collective: allreduce, size: 1G, slow_nic: [none, 5000=0.5, 5000=0.1]}
  - name: 405B step
    model: llama3-405b
    tp: 8
    pp: 16
    vpp: 8
    sequence_parallel: true
    tp_overlap: true
    zero: 1
    dp_overlap: true
    stack: tuned
    seq: 8192
    global_batch: 2048
    slow_nic: [none, 5000=0.5, 5000=0.1]
