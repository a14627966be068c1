"""Users of a service: threads that stream without pause, and share no code with the probe."""

import http.client
import json
import threading
import time
from collections import Counter
from contextlib import closing

PROMPT = "from a user"


def stream(connection, key=None, tokens=8, prompt=PROMPT, **fields):
    """Returns the name of the host that served it. Raises unless every token came."""
    body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "stream": True}
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    connection.request("POST", "/v1/completions", json.dumps(body | fields), headers)
    reply = connection.getresponse()
    text = reply.read().decode()
    if reply.status != 200 or text.count(" word") != tokens - 1 or "usage" not in text:
        raise ValueError(f"HTTP {reply.status}: {text[:200]}")
    return reply.headers["Served-By"]


class Clients:
    """Half of them keep their connections. None ever retries."""

    def __init__(self, address, port, key=None, count=6, **request):
        self.place, self.key, self.request = (address, port), key, request
        self.served, self.failures = Counter(), []
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._work, args=(n % 2,)) for n in range(count)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *error):
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def _work(self, keeps_connection):
        with closing(http.client.HTTPConnection(*self.place, timeout=30)) as connection:
            while not self._stop.is_set():
                try:
                    self.served[stream(connection, self.key, **self.request)] += 1
                except (OSError, ValueError, http.client.HTTPException) as error:
                    self.failures.append(repr(error))
                    connection.close()
                    time.sleep(0.05)
                if not keeps_connection:
                    connection.close()
