# One machine of your own, and an existing Compute Engine VM for the peaks. The VM starts when
# the machine's slots are full, and stops when it is idle. Needs the extra `gce`.

cluster_name: burst
max_workers: 6
idle_timeout_minutes: 1

# Ray reads these three, and max_workers, before it loads a provider. Keep them, even empty.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

auth: {ssh_user: ml, ssh_private_key: ~/.ssh/id_ed25519}

provider:
  type: external
  module: ray_slots.StaticSlotNodeProvider
  activate: source ~/venv/bin/activate
  use_internal_ips: true                         # Ray's nodes must reach each other directly.
  gce: {stop_after_idle_s: 300}
  hosts:
    gpu-a:
      address: gpu-a.example.com
      slots:
        - {gpus: 0-1, types: transformer}
    cloud-1:
      gce: {project: my-project, zone: us-central1-a, instance: gpu-1}
      slots:                                     # A VM may be off, so it states its shares.
        - {gpus: 0-3, types: transformer, cpus: 12, memory: 80GiB}
