"""Implements the Kubernetes operator, which turns TrainingJobs into pods and attempts."""
