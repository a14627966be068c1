"""What each host should run. Plain functions of the fleet file and a survey; no host is touched."""
