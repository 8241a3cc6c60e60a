"""Checking and scaling the matrices that solvers and selectors are given."""
