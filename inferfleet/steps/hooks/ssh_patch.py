"""Hands pyinfra's connecting over to steps/ssh/, where hosts share their bastion's login."""

from pyinfra.connectors.ssh import SSHConnector

from inferfleet.steps.ssh.connections import connect


def share_bastions() -> None:
    SSHConnector.connect = connect  # type: ignore[method-assign, assignment]
