# Two hosts over SSH, with 1 encoder, 6 transformer and 1 decoder slots.
# Each host needs the same Python and Ray. The head also needs paramiko.

cluster_name: video
max_workers: 8
idle_timeout_minutes: 1

# Ray reads these three, and max_workers, before it loads a provider. Keep them, even empty.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

# Optional: ~/.ssh/config is obeyed. But the head can log in to its workers only with a key
# that this file names, or with one that it already has.
auth: {ssh_user: ml, ssh_private_key: ~/.ssh/id_ed25519}

provider:
  type: external
  module: ray_slots.StaticSlotNodeProvider
  head: gpu-a                                    # The head takes no GPU.
  activate: source ~/venv/bin/activate           # Runs before every command.
  hosts:
    gpu-a:
      address: gpu-a.example.com
      slots:
        - {gpus: 0, types: encoder}
        - {gpus: 1, types: decoder}
        - {gpus: 2-3, types: transformer}
    gpu-b:
      address: gpu-b.example.com
      ssh: {user: ops, port: 2222}
      env: {RDMA_IFACE: mlx5_0}
      slots:
        - {gpus: 0-3, types: transformer}
