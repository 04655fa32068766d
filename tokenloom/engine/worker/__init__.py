"""Runs the steps that the scheduler decides, on one device."""
