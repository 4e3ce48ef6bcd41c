"""Holds what the framework adapters share. Start here to add an adapter for another framework.

An adapter is a public package `laststep/<framework>/` that gives `laststep.join` a state for that
framework. `base` has the class that such a state extends. `packages` imports the framework and
checks its version. `trainers` helps with frameworks that own the training loop.

To add one:

1. Add the supported versions to `packages.SUPPORTED`, and as an extra in pyproject.toml.
2. Create `laststep/<framework>/__init__.py`. Call `packages.require` there before importing
   anything else of the framework, and list the public names in `__all__`.
3. Subclass `base.Adapter`, and give it the `save` and `load` methods of `laststep.State`.
   Report an edit of the script, or an inexact resume, through `_resume_check.findings`.
4. If the script writes the loop, that is all: `laststep.jax` is the model. If the framework
   owns the loop, the adapter also calls `laststep.join` before training, `job.advance()` when
   a step is wholly over, and `job.finish()` at the end: `laststep.lightning._fit` is the model.
5. Name the package in `ADAPTERS` in tests/sdk/test_python_versions.py, so that it may import
   its framework. Test it in tests/frameworks, where `every_step.py` resumes a run from each step.
"""
