# accelerate launch --config_file two_processes.yaml train.py
# gradsafe needs nothing in this file. The processes use two GPUs, or gloo if the script passes cpu=True.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
main_process_ip: 127.0.0.1
mixed_precision: "no"
use_cpu: false
