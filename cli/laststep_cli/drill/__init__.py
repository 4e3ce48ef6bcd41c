"""Implements `laststep drill`, which checks that a preempted run ends exactly as a calm one.

Throughout this package, a "calm" run is one without preemptions. The "probe" is the part of the
library that records a trace of each rank's steps during a drill.
"""
