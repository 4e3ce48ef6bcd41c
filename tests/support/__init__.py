"""Provides the servers, processes and waits that several test suites share."""
