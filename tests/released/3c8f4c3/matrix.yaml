format_version: 1
products:
  - {collective: allreduce, gpus: 16, size: [1M, 1G]}
  - {model: [llama3-8b, llama3-70b], gpus: 8, zero: 1, seq: 4096, global_batch: 8}
  - {workload: workload.txt, topo: topology}
  - {model: llama3-8b, gpus: 8, tp: 3}
