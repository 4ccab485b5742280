#!/usr/bin/env python3
"""Environment steps per second of Stable-Baselines3's PPO on CartPole, with the settings of `manynode rl`."""

import argparse
import json
import time

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--steps", type=int, default=40_960)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    model = PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", n_envs=8, seed=0),
        learning_rate=lambda left: 1e-3 * left,
        n_steps=128,
        batch_size=256,
        n_epochs=10,
        gamma=0.98,
        gae_lambda=0.9,
        device="cpu",
        seed=0,
    )
    start = time.perf_counter()
    model.learn(args.steps)
    print(json.dumps({"env_steps_per_second": model.num_timesteps / (time.perf_counter() - start)}))


if __name__ == "__main__":
    main()
