"""Solvers and feature selection: tensors in, tensors and a report out."""

from torchlmdp.selection.stepwise import Selection, select
from torchlmdp.solvers._emulator.solve import EmulatorFit, EmulatorReport, emulator_program
from torchlmdp.solvers._lasso.solve import LassoFit, LassoReport, lasso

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
