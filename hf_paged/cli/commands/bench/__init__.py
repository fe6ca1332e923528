"""Measure speed, latency and memory."""
