"""A reverse proxy on loopback, which can be made to fail."""

import contextlib
import select
import socket
import socketserver
import threading

_PAGE = b"<html><body><h1>502 Bad Gateway</h1></body></html>"
_BAD_GATEWAY = b"HTTP/1.1 502 Bad Gateway\r\nContent-Type: text/html\r\nConnection: close\r\n\r\n" + _PAGE


class Proxy(socketserver.ThreadingTCPServer):
    """`fault` is None, "502", or "down" for closing each connection. A fault also cuts what is on its way."""

    daemon_threads = True
    request_queue_size = 64

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.port, self.fault = port, None


@contextlib.contextmanager
def running_proxy(port):
    with Proxy(port) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        yield proxy
        proxy.fault = "down"
        proxy.shutdown()


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        proxy, client = self.server, self.request
        with contextlib.suppress(OSError):
            if proxy.fault == "502":
                client.recv(1 << 20)
                client.sendall(_BAD_GATEWAY)
                return
            with socket.create_connection(("127.0.0.1", proxy.port)) as server:
                while proxy.fault is None:
                    for source in select.select([client, server], [], [], 0.02)[0]:
                        if not (data := source.recv(1 << 16)) or proxy.fault:
                            return
                        (server if source is client else client).sendall(data)
