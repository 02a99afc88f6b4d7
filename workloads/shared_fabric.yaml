# Three jobs on one fabric. Compare --placement packed with spread:
#   simflow share workloads/shared_fabric.yaml --gpus 256 --switch-ports 32 --family non-rail \
#       --oversubscription 4 --placement spread
products:
  - name: dense
    model: llama3-8b
    gpus: 64
    zero: 3
    seq: 4096
    global_batch: 64
  - name: experts
    model: mixtral-8x7b
    gpus: 128
    ep: 8
    pp: 4
    zero: 1
    seq: 4096
    global_batch: 256
  - name: burn-in
    collective: alltoall
    size: 1G
    gpus: 64
