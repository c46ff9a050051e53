"""`make demo`: a real cluster on four logical slots, from `ray up` to `ray down`."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
STYLE = {"starting": 33, "running": 32, "stopping": 33, "cooling": 36, "cached": 36}


class Demo:
    def __init__(self, home):
        # A home of its own, so that the demo leaves nothing in yours and calls nobody.
        self.env = {**os.environ, "HOME": home, "PATH": f"{BIN}:{os.environ['PATH']}"}
        self.env.update(RAY_USAGE_STATS_ENABLED="0", RAY_USAGE_STATS_REPORT_URL="off://")
        config = yaml.safe_load((ROOT / "autoscaler_configs/local.yaml").read_text())
        config["provider"]["state_dir"] = f"{home}/state"
        self.file = f"{home}/local.yaml"
        Path(self.file).write_text(yaml.safe_dump(config, sort_keys=False))
        self.children = []

    def start(self, program, *arguments):
        pipes = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        }
        command = [BIN / program, *arguments]
        self.children.append(
            subprocess.Popen(command, env=self.env, text=True, start_new_session=True, **pipes)
        )
        return self.children[-1]

    def finish(self, process):
        output = process.communicate(timeout=180)[0]
        if process.returncode:
            sys.exit(output)
        return output

    def ray(self, verb):
        print(f"\n$ ray {verb} -y autoscaler_configs/local.yaml", flush=True)
        began = time.monotonic()
        self.finish(self.start("ray", verb, "-y", self.file))
        print(f"  took {time.monotonic() - began:.1f} s", flush=True)

    def work(self):
        """Submit the tasks, and show the slots until all have stopped again."""
        print("\n$ ray submit autoscaler_configs/local.yaml examples/tasks.py\n", flush=True)
        watch = self.start("ray-slots", "status", self.file, "--watch", "--json")
        job = self.start("ray", "submit", self.file, ROOT / "examples/tasks.py")
        began, shown = time.monotonic(), None
        signal.alarm(240)
        for line in watch.stdout:
            slots = json.loads(line)["slots"]
            if shown is None:
                print(" " * 8 + "".join(f"{s['types'][0]} {s['gpus'][0]}".ljust(16) for s in slots))
            if shown != (shown := [slot["state"] for slot in slots]):
                print(
                    f"{time.monotonic() - began:4.0f} s  {''.join(map(paint, shown))}", flush=True
                )
            if job.poll() or (job.poll() == 0 and set(shown) <= {"free", "cached"}):
                break
        signal.alarm(0)
        lines = self.finish(job).splitlines()
        print("", *(line for line in lines if line.startswith(("request", "done"))), sep="\n")

    def show_autoscalers_calls(self):
        print("\n$ ray-slots logs autoscaler_configs/local.yaml head | grep _node\n")
        for _ in range(10):  # Ray's last call comes a tick or two after its node has ended.
            log = self.finish(self.start("ray-slots", "logs", self.file, "head"))
            if log.count("terminate_node") >= log.count("create_node"):
                break
            time.sleep(1)
        print(*(line for line in log.splitlines() if "_node: " in line), sep="\n")

    def show_reuse(self):
        print("\n$ ray-slots events autoscaler_configs/local.yaml | grep reused\n")
        events = self.finish(self.start("ray-slots", "events", self.file))
        print(*(line for line in events.splitlines() if "reused" in line), sep="\n")

    def end(self):
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        for child in self.children:
            child.kill()
            child.communicate()
        self.ray("down")


def paint(state):
    text = state.ljust(16)
    return f"\033[{STYLE.get(state, 0)}m{text}\033[0m" if sys.stdout.isatty() else text


def main():
    for number in (signal.SIGTERM, signal.SIGALRM):
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="ray-slots-demo-") as home:
        demo = Demo(home)
        try:
            demo.ray("up")
            demo.work()
            demo.work()  # The slots are cached now.
            demo.show_autoscalers_calls()
            demo.show_reuse()
            for path in sys.argv[1:]:
                demo.finish(demo.start("ray-slots", "events", demo.file, "--timeline", path))
        except KeyboardInterrupt:
            sys.exit(130)
        finally:
            demo.end()


if __name__ == "__main__":
    main()
