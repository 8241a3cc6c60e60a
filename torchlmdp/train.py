"""The command line: python -m torchlmdp.train +exp=sparse."""

import gc
import sys

import hydra
from omegaconf import DictConfig

from torchlmdp.cli import CONF
from torchlmdp.cli.job import run_job
from torchlmdp.cli.launch import launch


@hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")
def main(config: DictConfig) -> float:
    # Launchers pickle this function, so its work stays in a module that workers can import.
    return run_job(config)


if __name__ == "__main__":
    gc.freeze()  # Or each full collection, and the exit, would walk all that torch has imported.
    launch(main, sys.argv[1:])
