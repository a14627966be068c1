"""Gives a group the hosts and the logins of an Ansible inventory."""
