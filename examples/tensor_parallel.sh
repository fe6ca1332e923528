#!/bin/sh
# Runs tensor_parallel.py on RANKS processes of this machine: one GPU each, or the CPU if there are no GPUs.
# Usage: [RANKS=2] [PORT=29500] tensor_parallel.sh [MODEL]
# accelerate starts several processes only under --multi_gpu, which needs no GPU.
exec accelerate launch --multi_gpu --num_processes "${RANKS:-2}" --num_machines 1 \
    --main_process_ip 127.0.0.1 --main_process_port "${PORT:-29500}" --mixed_precision no --dynamo_backend no \
    "$(dirname "$0")/tensor_parallel.py" "$@"
