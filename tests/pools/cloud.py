"""moto's EC2 on a host's loopback, with the faults of the real one. Run as a program, this is that server.

moto launches `MinCount` instances where EC2 launches up to `MaxCount`, so the server evens that out. moto also ignores client
tokens, and is left so: whoever sends a launch twice gets it twice. moto takes nearly any request, so each is first
checked against AWS's own model of the API.
"""

import base64
import http.client
import io
import json
import os
import re
import subprocess
import sys
import threading
from urllib.parse import parse_qsl, urlencode

PORT = 5000
URL = f"http://127.0.0.1:{PORT}/"
# The other key's account has no instances.
OTHER_KEY_ID = "AKIAOTHER"
KEY_ID, SECRET = "AKIAMADEUP", "made-up-secret"
ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true", "AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET,
    "MOTO_EC2_LOAD_DEFAULT_AMIS": "false", "PATH": os.environ["PATH"],
}


class Cloud:
    def __init__(self, host):
        self.host = host
        self.process = subprocess.Popen([*host.enter(), sys.executable, "-B", __file__], env=ENVIRONMENT, stdout=subprocess.PIPE)
        assert self.process.stdout.readline() == b"ready\n"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    def ask(self, **orders):
        """Sets faults, and gives what has happened so far."""
        connection = http.client.HTTPConnection("127.0.0.1", PORT)
        with self.host.socket() as connection.sock:
            connection.sock.connect(("127.0.0.1", PORT))
            connection.request("POST", "/control", json.dumps(orders))
            return json.load(connection.getresponse())

    def instances(self, state=None):
        return [instance for instance in self.ask()["instances"] if state in (None, instance["state"])]


class Server:
    def __init__(self):
        from botocore.session import Session
        from moto.ec2.models import ec2_backends
        from moto.moto_server.werkzeug_app import create_backend_app

        self.moto, self.backend, self.lock = create_backend_app("ec2"), ec2_backends["123456789012"]["us-east-1"], threading.Lock()
        # `stock` has how many are left of a type, and `stall` the number of a launch whose answer never comes.
        # `fail` has the codes with which the next launches fail, and `stillborn` the reason for which the next one's instance dies.
        # `garble` spoils the answer to the next attachment of a volume.
        self.faults, self.requests, self.launches = {"throttle": 0, "stock": {}, "stall": 0, "fail": []}, 0, []
        # A key of `stock` may also be TYPE@SUBNET. `full` lists subnets without addresses, and `refuse` has a code for an action.
        # `prices` has the spot price of each type in each zone. With `hang`, no listing is answered.
        self.faults |= {"full": [], "refuse": {}, "prices": {}}
        self.tokens = []
        self.model = Session().get_service_model("ec2")

    def __call__(self, environ, respond):
        body = environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]))
        if self.faults.get("hang") and b"Action=DescribeInstances" in body:
            threading.Event().wait()
        with self.lock:
            before = len(self.launches)
            answer = self.control(json.loads(body), respond) if environ["PATH_INFO"] == "/control" else self.api(environ, body, respond)
            is_stalled = before < len(self.launches) == self.faults["stall"]
        if is_stalled:
            threading.Event().wait()
        return answer

    def control(self, orders, respond):
        for action, reason in (("interrupt", "Server.SpotInstanceTermination"), ("shut_down", "Client.InstanceInitiatedShutdown")):
            if name := orders.pop(action, None):
                self.end(name, reason)
        if ending := orders.pop("end", None):
            self.end(*ending)
        made = {"subnets": {zone: subnet.id for zone, subnet in self.backend.get_default_subnets().items()}}
        if zone := orders.pop("provide", None):
            made |= {"volume": self.backend.create_volume(1, zone).id, "address": self.backend.allocate_address("vpc").public_ip}
        self.faults |= orders
        instances = [{
            "id": instance.id, "state": instance.state, "type": instance.instance_type, "key": instance.key_name,
            "lifecycle": instance.lifecycle, "tags": {tag["key"]: tag["value"] for tag in instance.get_tags()},
            "address": instance.public_ip, "devices": list(instance.block_device_mapping),
        } for instance in self.backend.all_instances()]
        respond("200 OK", [])
        seen = {"instances": instances, "launches": self.launches, "tokens": self.tokens, "keys": list(self.backend.key_pairs)}
        return [json.dumps(seen | made).encode()]

    def end(self, name, reason):
        self.backend.terminate_instances([name])
        self.backend.get_instance(name).state_reason.code = reason

    def api(self, environ, body, respond):
        def refuse(status, code):
            respond(status, [("Content-Type", "text/xml")])
            return [f"<Response><Errors><Error><Code>{code}</Code><Message>No.</Message></Error></Errors></Response>".encode()]

        form = dict(parse_qsl(body.decode()))
        self.requests += 1
        if not is_signed(environ, body):
            return refuse("401 Unauthorized", "AuthFailure")
        if code := violation(self.model, form) or self.faults["refuse"].get(form["Action"]):
            return refuse("400 Bad Request", code)
        if form["Action"] == "DescribeSpotPriceHistory" and self.faults["prices"]:
            items = "".join(
                f"<item><instanceType>{kind}</instanceType><availabilityZone>{zone}</availabilityZone><spotPrice>{price}</spotPrice></item>"
                for kind, zones in self.faults["prices"].items() for zone, price in zones.items())
            respond("200 OK", [("Content-Type", "text/xml")])
            return ["<{0}><spotPriceHistorySet>{1}</spotPriceHistorySet></{0}>".format(form["Action"] + "Response", items).encode()]
        if self.faults["throttle"] and self.requests % self.faults["throttle"] == 0:
            return refuse("503 Service Unavailable", "RequestLimitExceeded")
        if form["Action"] == "TerminateInstances" and self.faults.get("protect") in form.values():
            return refuse("400 Bad Request", "OperationNotPermitted")
        if form["Action"] == "AttachVolume" and self.faults.get("in_use") == form["VolumeId"]:
            return refuse("400 Bad Request", "VolumeInUse")
        if form["Action"] == "DescribeInstances":
            form["MaxResults"] = "2"
            if OTHER_KEY_ID in environ["HTTP_AUTHORIZATION"]:
                form["Filter.1.Value.1"] = "none"
        if form["Action"] == "RunInstances":
            self.tokens.append(form["ClientToken"])
            if self.faults["fail"]:
                code = self.faults["fail"].pop(0)
                return refuse("500 Internal Server Error" if code == "InternalError" else "400 Bad Request", code)
            if form.get("SubnetId") in self.faults["full"]:
                return refuse("400 Bad Request", "InsufficientFreeAddressesInSubnet")
            stock, kind = self.faults["stock"], form.get("InstanceType")
            if (placed := f"{kind}@{form.get('SubnetId')}") in stock:
                kind = placed
            count = min(int(form["MaxCount"]), stock.get(kind, sys.maxsize))
            if count == 0:
                return refuse("500 Internal Server Error", "InsufficientInstanceCapacity")
            stock[kind] = stock.get(kind, sys.maxsize) - count
            self.launches.append(form | {"UserData": base64.b64decode(form.get("UserData", "")).decode()})
            form["MinCount"] = str(count)
        body = urlencode(form).encode()
        answer = list(self.moto(environ | {"wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body))}, respond))
        if form["Action"] == "RunInstances" and (reason := self.faults.pop("stillborn", None)):
            self.end(self.backend.all_instances()[-1].id, reason)
        if form["Action"] == "AttachVolume" and self.faults.pop("garble", False):
            self.faults["in_use"] = form["VolumeId"]
            return [b"".join(answer).replace(b"AttachVolumeResponse", b"x" * len("AttachVolumeResponse"))]
        return answer


def violation(model, form):
    """The code with which EC2 refuses a request that breaks its model, or a rule that the model's text states."""
    def wire_name(name, member):
        name = member.serialization.get("queryName") or member.serialization.get("name", name)
        return name[0].upper() + name[1:]

    for parameter, value in form.items():
        if parameter in ("Action", "Version"):
            continue
        shape = model.operation_model(form["Action"]).input_shape
        for part in parameter.split("."):
            if shape.type_name == "list":
                shape = shape.member if part.isdigit() and int(part) > 0 else None
            else:
                shape = {wire_name(*member): member[1] for member in getattr(shape, "members", {}).items()}.get(part)
            if shape is None:
                return "UnknownParameter"
        if shape.type_name == "integer" and not shape.metadata.get("min", 1) <= int(value) <= shape.metadata.get("max", 2**31):
            return "InvalidParameterValue"
        if value not in (getattr(shape, "enum", None) or [value]):
            return "InvalidParameterValue"
    if "CreditSpecification.CpuCredits" in form and not re.match(r"t[2-9]", form.get("InstanceType", "")):
        return "InvalidParameterCombination"
    if "SubnetId" in form and "SecurityGroup.1" in form:
        return "InvalidParameterCombination"
    if len(form.get("ClientToken", "")) > 64 or float(form.get("InstanceMarketOptions.SpotOptions.MaxPrice", 1)) <= 0.001:
        return "InvalidParameterValue"
    return None


def is_signed(environ, body):
    """botocore is the judge."""
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    request = AWSRequest("POST", URL, {"content-type": environ["CONTENT_TYPE"], "x-amz-date": environ["HTTP_X_AMZ_DATE"]}, body)
    request.context["timestamp"] = environ["HTTP_X_AMZ_DATE"]
    signer = SigV4Auth(Credentials(KEY_ID, SECRET), "ec2", "us-east-1")
    signature = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
    return environ["HTTP_AUTHORIZATION"].endswith(f"Signature={signature}")


if __name__ == "__main__":
    import logging

    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", PORT, Server(), threaded=True)
    print("ready", flush=True)
    server.serve_forever()
