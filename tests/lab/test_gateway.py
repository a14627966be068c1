"""The front door: real HAProxy, its key and TLS, and who else can reach the replicas."""

import http.client
import ssl
import threading
from contextlib import closing

import pytest

from tests.lab import observe
from tests.support import lab
from tests.support.certificates import write_certificate
from tests.support.clients import Clients, stream
from tests.support.lab import wait_until
from tests.support.pool import GATEWAY_PORT, can_connect
from tests.support.repositories import Package

pytestmark = pytest.mark.lab


def test_the_door_guards_every_route_and_mends_itself(pool):
    gateway, host = pool.gateway, pool.hosts[0]

    def connect(name="first"):
        trust = ssl.create_default_context(cafile=pool.folder / f"{name}.crt")
        return closing(http.client.HTTPSConnection(gateway.address, GATEWAY_PORT, context=trust))

    def status_of(route, headers):
        with connect() as connection:
            connection.request("GET", route, headers=headers)
            return connection.getresponse().status

    def write(name):
        write_certificate(pool.folder, name, gateway.address)
        tls = {"certificate": f"{name}.crt", "key": f"{name}.key"}
        pool.release("only", gateway={"tls": tls, "network": f"{lab.NETWORK}.0/24"})

    write("first")
    assert "will set up the gateway of llm" in pool.pyinfra("serve", "--dry").output
    assert "https://" in pool.serve().curl_line

    for route in ("/", "/health", "/metrics", "/invocations", "/v1/models"):
        for wrong in ("", "Bearer ", "Bearer first-ke", "Basic  first-key", "first-key"):
            assert status_of(route, {"Authorization": wrong} if wrong else {}) == 401
    assert status_of("/health", {"Authorization": "bearer first-key"}) == 200
    assert observe.reachable(gateway, host, [pool.port]) == [pool.port]
    assert observe.reachable(pool.hosts[1], host, [pool.port]) == []
    assert not can_connect(host.address, pool.port)
    assert "first-key" not in gateway.run("journalctl; ps -eo args; cat /opt/*/gateways/*/*.cfg")
    assert gateway.run("find /opt/inferfleet/gateways/llm -maxdepth 0 -perm 700")

    before = [observe.files(one) for one in (gateway, host)]
    pool.serve()
    assert [observe.files(one) for one in (gateway, host)] == before

    # A stream of three seconds outlives the reload that brings a new certificate.
    write("second")
    with connect() as connection:
        long = threading.Thread(target=lambda: served.append(stream(connection, "first-key", 120)))
        served = []
        long.start()
        pool.serve()
        long.join()
    with connect("second") as connection:
        assert stream(connection, "first-key")
    assert len(served) == 1

    gateway.run("echo '# mine' >>/opt/inferfleet/gateways/llm/haproxy.cfg")
    assert "gateway of llm: its files were changed" in pool.inferfleet("status", status=3).stdout
    gateway.run("systemctl disable --now inferfleet-llm.gateway; rm -r /opt/inferfleet/gateways")
    pool.serve()
    assert pool.inferfleet("status").row(gateway.address)[2:] == ["gateway", "serving", "4/4"]
    assert pool.starts() == [["only"]] * 4

    pool.inferfleet("remove", "-y")
    assert [observe.traces(one) for one in (gateway, host)] == ["", ""]
    assert not gateway.path("/opt/inferfleet").exists()


def test_a_gateway_on_a_serving_host_sends_to_the_least_busy_replica(hosts, fleet_of):
    controller, door = fleet_of(hosts[:2]), (hosts[0].address, GATEWAY_PORT)

    def write(note, **settings):
        args = {"per-token": 0.02, "note": note, "slower": 10, "only-on": hosts[1].name}
        gateway = {"host": door[0], "port": door[1]}
        workload = {"input_tokens": 8, "output_tokens": 2, "concurrency": 1, "requests": 1}
        rollout = {"max_slowdown": None, "ready_timeout": 60}
        settings = {"gateway": gateway, "workload": workload, "rollout": rollout, **settings}
        controller.write(args=args, replicas=2, **settings)

    write("old")
    controller.serve()
    with Clients(*door, count=4) as clients:
        wait_until(lambda: clients.served.total() > 40)
        shares = [clients.served[host.name] for host in hosts[:2]]
        write("new")
        controller.serve()

    assert clients.failures == []
    assert shares[0] > 3 * shares[1] > 0

    write("new", gateway=None)
    controller.serve()
    assert not can_connect(*door)
    assert not hosts[0].path("/opt/inferfleet/gateways/llm").exists()


def test_haproxy_is_installed_where_it_is_lacking(hosts, spend, mirror):
    host, controller = hosts[0], spend(hosts[:1])
    # The package is a stand-in that leads to the real program.
    program = {"/usr/sbin/haproxy": '#!/bin/sh\nexec /srv/haproxy "$@"\n'}
    source = f"{mirror.url}/{mirror.apt('haproxy', [Package('haproxy', files=program)])}"
    host.path("/etc/apt/sources.list").write_text(f"deb [trusted=yes] {source} /\n")
    host.run("cp /usr/sbin/haproxy /srv; dpkg --remove haproxy")
    controller.write(gateway=host.address)

    served = controller.serve()

    assert "install haproxy" in served.output
    assert f"http://{host.address}:80/" in served.curl_line
    assert "Paris" in controller.shell(served.curl_line)
