"""The fleet file named by FLEET (default inventories/local.yaml), as a pyinfra inventory."""

from inferfleet.steps import load_inventory

globals().update(load_inventory())
