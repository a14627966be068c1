"""What each host's watchdog is told, and the files for Prometheus and Grafana."""
