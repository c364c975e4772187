"""A user's shortest script. Given a model's URL, it prints the clock when it has a first trace."""

import sys
import time

import rollpool as rp


class Question(rp.Task):
    @rp.reward
    def correct(self, trace: rp.Trace) -> float:
        return float(trace.last_reply == "42")


class Questions(rp.Taskset[Question]):
    def load(self) -> list[Question]:
        return [Question(prompt="What is six times seven?")]


if __name__ == "__main__":
    with rp.Pool(workers=2) as pool:
        for trace in pool.run(Questions(), rp.Agent(model="mock", base_url=sys.argv[1])):
            if trace.reward != 1:
                sys.exit(f"the rollout earned {trace.reward}, not 1: {trace.error}")
            print(time.monotonic())
