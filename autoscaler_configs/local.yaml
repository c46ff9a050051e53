# Runs on any Linux machine: four logical slots, with no GPU and no SSH.
#
#   ray up -y autoscaler_configs/local.yaml
#   ray submit autoscaler_configs/local.yaml examples/tasks.py
#   ray down -y autoscaler_configs/local.yaml

cluster_name: local
max_workers: 4
idle_timeout_minutes: 0.1   # A slot's node stops after six idle seconds.

# Ray reads these three, and max_workers, before it loads a provider. Keep them, even empty.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

provider:
  type: external
  module: ray_slots.StaticSlotNodeProvider
  check_gpus: false         # The GPU numbers below need not exist.
  reuse_cooldown_s: 1
  hosts:
    localhost:              # With no `ssh` block, localhost is driven without SSH.
      slots:
        - {gpus: 0, types: encoder}
        - {gpus: 1-2, types: transformer}
        - {gpus: 3, types: decoder}
