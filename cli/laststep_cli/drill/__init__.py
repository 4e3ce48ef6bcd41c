"""Implements `laststep drill`, which checks that a preempted run ends exactly as a calm one.

Throughout this package, a "calm" run is one that loses no worker, and the "preempted" run is the
one that does, by whichever fault. The "probe" is the part of the library that records a trace of
each rank's steps during a drill.
"""
