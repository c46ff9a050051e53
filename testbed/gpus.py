"""GPUs behind the stand-in driver, which the real pynvml loads."""

import contextlib
import glob
import os
import subprocess
import uuid
from pathlib import Path

from testbed.system import program


class Gpus:
    def __init__(self, folder, count, name="NVIDIA H100 80GB HBM3", old_driver=False):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True)
        source = Path(__file__).with_name("nvml_standin.c")
        library = self.folder / "libnvidia-ml.so.1"
        flags = ["-shared", "-fPIC", *["-DOLD_DRIVER"] * old_driver]
        subprocess.run([program("cc"), *flags, "-o", library, source], check=True)
        self.env = {"LD_LIBRARY_PATH": str(self.folder), "NVML_STANDIN": str(self.folder)}
        self.uuids = [f"GPU-{uuid.uuid4()}" for _ in range(count)]
        self.set(0, count=count, xids="")
        for index, each in enumerate(self.uuids):
            self.set(index, uuid=each, name=name, device="")

    def add_cuda(self):
        """A libcuda that does nothing. The path that is returned exists once it is initialised."""
        source, library = Path(__file__).with_name("cuda_standin.c"), self.folder / "libcuda.so.1"
        subprocess.run([program("cc"), "-shared", "-fPIC", "-o", library, source], check=True)
        self.env["CUDA_STANDIN"] = str(used := self.folder / "cuda-was-initialised")
        return used

    def set(self, index, **properties):
        for key, value in properties.items():
            staging = self.folder / f"{index}.{key}.new"
            staging.write_text(str(value))
            staging.replace(self.folder / f"{index}.{key}")

    def show(self, index, hidden_mib=0, **lists):
        """Put processes on a GPU: for `compute`, `graphics` and `mps`, each PID with its MiB."""
        used = hidden_mib + sum(mib for listed in lists.values() for mib in listed.values())
        for kind in ("compute", "graphics", "mps"):
            lines = (f"{pid} {mib}\n" for pid, mib in lists.get(kind, {}).items())
            self.set(index, **{kind: "".join(lines)})
        self.set(index, used_mib=used)

    def split(self, index, instances):
        """Turn MIG on, and return the instances' UUIDs."""
        uuids = [f"MIG-{uuid.uuid4()}" for _ in range(instances)]
        for number, each in enumerate(uuids):
            self.set(100 * (index + 1) + number, uuid=each, name="NVIDIA H100 MIG 1g.10gb")
        self.set(index, instances=instances)
        return uuids

    def watchers(self, index):
        """How many times its XIDs have been subscribed to."""
        path = self.folder / f"{index}.watched"
        return path.stat().st_size if path.exists() else 0

    def is_open(self, index):
        """Whether some process has the GPU open, so that it could not be reset."""
        device = str(self.folder / f"{index}.device")
        for path in glob.glob("/proc/[0-9]*/fd/*"):
            with contextlib.suppress(OSError):
                if os.readlink(path) == device:
                    return True
        return False

    def raise_xid(self, index, xid, instance=0xFFFFFFFF):
        with (self.folder / "0.xids").open("a") as file:
            file.write(f"{index} {xid} {instance}\n")
