"""Measures the gate and its peers. `scenarios.py` lists the workloads and targets."""
