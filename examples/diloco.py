"""DiLoCo (Douillard et al., arXiv 2311.08105) in Python. It has the losses and bytes of the built-in one."""

import dataclasses

import manynode


@dataclasses.dataclass
class Diloco(manynode.Communication):
    sync_every: int = 20
    lr: float = 0.7
    momentum: float = 0.9

    def start(self, fleet: manynode.Fleet) -> None:
        fleet.state.create("theta", "shared", fleet.initial_params())
        fleet.state.create("velocity", "shared")

    def is_due(self, step: int) -> bool:
        return step % self.sync_every == 0

    def communicate(self, fleet: manynode.Fleet, network: manynode.Network) -> None:
        delta = fleet.state["theta"] - network.mean(fleet.params)
        fleet.state["velocity"] = self.momentum * fleet.state["velocity"] + delta
        fleet.state["theta"] -= self.lr * (delta + self.momentum * fleet.state["velocity"])
        fleet.params = fleet.state["theta"]


if __name__ == "__main__":
    print(manynode.compare({"nodes": 8, "steps": 200}, strategies=[Diloco(), "diloco"]))
