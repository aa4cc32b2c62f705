"""A SciTokens issuer for a test's own network: `issuer.py FOLDER HOST` serves HTTPS with FOLDER/HOST.pem.

Every path is an issuer, with the keys in FOLDER/jwks.json; the one at /silent never answers.
Each request's path is added to FOLDER/asked.
"""

import http.server
import json
import ssl
import sys
import time
from pathlib import Path

folder, host = Path(sys.argv[1]), sys.argv[2]


class Issuer(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        with open(folder / "asked", "a") as asked:
            print(self.path, file=asked)
        if self.path.startswith("/silent"):
            time.sleep(600)
        about = json.dumps({"jwks_uri": f"https://{host}/keys"})
        body = ((folder / "jwks.json").read_text() if self.path == "/keys" else about).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain(folder / f"{host}.pem", folder / f"{host}.key")
server = http.server.ThreadingHTTPServer((host, 443), Issuer)
server.socket = context.wrap_socket(server.socket, server_side=True)
print("ready", flush=True)
server.serve_forever()
