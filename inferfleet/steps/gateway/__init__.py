"""Drives a service's load balancer during a rollout."""
