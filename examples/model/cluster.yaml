# A real model on this machine, with or without a GPU. From the repository's root:
#   pip install torch transformers
#   ray up -y examples/model/cluster.yaml
#   ray-slots status examples/model/cluster.yaml --watch    # until the preload is ready
#   ray submit examples/model/cluster.yaml examples/model/ask.py     # as a Ray actor
#   curl -d "translate English to German: The house is small." localhost:8000/ask   # as a service, from zero
#   ray down -y examples/model/cluster.yaml
cluster_name: model
max_workers: 1
idle_timeout_minutes: 0.1
setup_commands: []
head_setup_commands: []
worker_setup_commands: []
file_mounts:
  ~/ray-slots-model: examples/model

provider:
  type: external
  module: ray_slots.StaticSlotNodeProvider
  check_gpus: false    # Remove this if the machine has an NVIDIA GPU.
  activate: export PYTHONPATH=~/ray-slots-model
  preload:
    transformer: [flan]
  stages:
    transformer:
      command: python -m answer
      route: /ask
      scale: {min: 0, cooldown_s: 10}
  hosts:
    localhost:
      slots: [{gpus: 0, types: transformer}]
