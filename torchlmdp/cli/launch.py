"""Starting Hydra on what the user typed."""

import argparse
import signal
import sys
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from torchlmdp.cli.arguments import split_arguments
from torchlmdp.cli.refusals import plain_refusals
from torchlmdp.cli.sources import use_tolerant_reader
from torchlmdp.cli.sweep import resumed_sweep
from torchlmdp.runs.names import run_name
from torchlmdp.runs.signals import STOP_SIGNALS


def launch(main: Callable[[], object], arguments: list[str]) -> None:
    """Call a `hydra.main` function with these command-line words."""
    typed, handlers = sys.argv, {number: signal.getsignal(number) for number in STOP_SIGNALS}
    try:
        with plain_refusals():
            use_tolerant_reader()
            OmegaConf.register_new_resolver("run_name", _folder_name, replace=True)
            overrides, options = resumed_sweep(*split_arguments(arguments))
            sys.argv = [typed[0], *overrides, *options]
            # Python 3.14 checks that each option's help is a string, and one of Hydra 1.3's is not.
            with patch.object(argparse.ArgumentParser, "_check_help", create=True):
                main()
    finally:
        sys.argv = typed
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _folder_name(_root_: DictConfig) -> str:
    unresolved: Any = OmegaConf.to_container(_root_)
    return "sweep" if _root_.hydra.mode == RunMode.MULTIRUN else run_name(unresolved)
