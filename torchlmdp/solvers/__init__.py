"""Solvers and feature selection: tensors in, tensors and a report out."""

from torchlmdp.solvers._emulator import EmulatorFit, EmulatorReport, emulator_program
from torchlmdp.solvers._lasso import LassoFit, LassoReport, lasso
from torchlmdp.solvers.selection import Selection, select

__all__ = [
    "EmulatorFit",
    "EmulatorReport",
    "LassoFit",
    "LassoReport",
    "Selection",
    "emulator_program",
    "lasso",
    "select",
]
