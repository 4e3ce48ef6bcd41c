"""Copies the compilation caches of Inductor, Triton and JAX between a job's pods.

A pod only ever pulls, and only from a pod that the operator lists for the same job.
"""
