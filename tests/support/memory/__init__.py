"""A fleet in the test's own process, with no subprocess, socket or real time.

pyinfra, the playbooks, the agent's handlers and the probe's jobs are real. Each host is a folder.

    fleet.py    What a test holds: it writes the fleet file, runs playbooks and looks at hosts.
    process.py  Runs pyinfra's command here, and leaves this process as it was.
    agent.py    The far end of a connection, and what its handlers get in place of a machine.
    host.py     A host's systemd.
    cards.py    Its NVIDIA cards.
    gateway.py  HAProxy, and its clients.
    engine.py   An engine, and the faults that it can have.
    faults.py   Seeded faults in a rollout over replicas of two hosts.
    clock.py    Time that passes only while everything waits.
"""
