"""GPUs behind the stand-in driver, which the real pynvml loads."""

import subprocess
import uuid
from pathlib import Path

from testbed.system import program


class Gpus:
    def __init__(self, folder, count, name="NVIDIA H100 80GB HBM3"):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True)
        source = Path(__file__).with_name("nvml_standin.c")
        library = self.folder / "libnvidia-ml.so.1"
        subprocess.run([program("cc"), "-shared", "-fPIC", "-o", library, source], check=True)
        self.env = {"LD_LIBRARY_PATH": str(self.folder), "NVML_STANDIN": str(self.folder)}
        self.uuids = [f"GPU-{uuid.uuid4()}" for _ in range(count)]
        self.set(0, count=count, xids="")
        for index, each in enumerate(self.uuids):
            self.set(index, uuid=each, name=name)

    def set(self, index, **properties):
        for key, value in properties.items():
            staging = self.folder / f"{index}.{key}.new"
            staging.write_text(str(value))
            staging.replace(self.folder / f"{index}.{key}")

    def split(self, index, instances):
        """Turn MIG on, and return the instances' UUIDs."""
        uuids = [f"MIG-{uuid.uuid4()}" for _ in range(instances)]
        for number, each in enumerate(uuids):
            self.set(100 * (index + 1) + number, uuid=each, name="NVIDIA H100 MIG 1g.10gb")
        self.set(index, instances=instances)
        return uuids

    def is_watched(self, index):
        return (self.folder / f"{index}.watched").exists()

    def raise_xid(self, index, xid):
        with (self.folder / "0.xids").open("a") as file:
            file.write(f"{index} {xid}\n")
