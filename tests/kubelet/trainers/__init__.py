"""Holds the training scripts that only the tests on real kubelets run."""
