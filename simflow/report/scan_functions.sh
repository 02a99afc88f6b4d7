
# Submit this from its own folder, with NCCL_TESTS set to where nccl-tests was built with MPI=1:
#   NCCL_TESTS=/opt/nccl-tests/build sbatch scan.sbatch
# A test that hangs ends after TEST_MINUTES. SLURM_MPI_TYPE chooses the MPI plugin.
: "${NCCL_TESTS:?Set NCCL_TESTS to the folder that holds all_reduce_perf}"
cd "${SLURM_SUBMIT_DIR:-.}" && mkdir -p logs || exit 1
export SLURM_MPI_TYPE=${SLURM_MPI_TYPE:-pmix}

step() {
    printf '%s\n' "${settings[@]}"
    env "${settings[@]}" srun --overlap --cpu-bind=none --kill-on-bad-exit \
        --time="${TEST_MINUTES:-10}" "$@"
}

# servers LOG PROGRAM HOST...
servers() {
    local log=$1 program=$2 IFS=,
    shift 2
    step --nodelist="$*" --nodes=$# --ntasks=$(($# * gpus_per_server)) \
        "$NCCL_TESTS/$program" -b 2G -e 8G -f 2 -n "$iterations" >"$log" 2>&1
}

# nics LOG PROGRAM HOST HOST GPU GPU [LID LID]
# With one GPU on each host, NCCL uses the NIC beside that GPU.
nics() {
    {
        step --nodelist="$3,$4" --nodes=2 --ntasks=2 --ntasks-per-node=1 bash -c \
            '[ "$SLURMD_NODENAME" = "$1" ] && gpu=$2 || gpu=$3; shift 3; NCCL_TESTS_DEVICE=$gpu exec "$@"' \
            bash "$3" "$5" "$6" "$NCCL_TESTS/$2" -b 512M -e 2G -f 2 -n "$iterations"
        # The routes let simflow name a spine or a cable. ibtracert needs access to /dev/infiniband.
        if [ $# = 8 ] && command -v ibtracert >/dev/null; then
            ibtracert "$7" "$8" 2>/dev/null
            ibtracert "$8" "$7" 2>/dev/null
        fi
    } >"$1" 2>&1
}
