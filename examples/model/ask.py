"""Ask a model that has no running node, and time its first answer."""

import sys
import time

import ray


@ray.remote(num_gpus=1, resources={"transformer": 1})
class Model:
    def __init__(self):
        import flan  # With `preload`, it is there already.

        self.answerer = flan.Answerer()

    def answer(self, question):
        return self.answerer.answer(question)


ray.init(address="auto")
question = " ".join(sys.argv[1:]) or "translate English to German: The house is small."
began = time.monotonic()
answer = ray.get(Model.remote().answer.remote(question))
print(f"{answer} ({time.monotonic() - began:.1f} s)")
