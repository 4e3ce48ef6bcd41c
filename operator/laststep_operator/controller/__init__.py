"""Runs the control loop: caches, a work queue, and a reconciler that executes each job's plan."""
