"""Network namespaces of the test's own, and certificates."""

import ipaddress
import shutil
import subprocess
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PEM = serialization.Encoding.PEM


def can_isolate():
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        return False
    probe = ["unshare", "-rn", "ip", "link", "add", "name", "one", "type", "veth"]
    return subprocess.call(probe, stderr=subprocess.DEVNULL) == 0


class Namespace:
    """A machine with only loopback. It lasts until `commands` kills its leftovers."""

    def __init__(self, commands, beside=None):
        # Two namespaces can be wired together only if one user namespace owns both.
        unshare = [*beside.prefix, "unshare", "-n"] if beside else ["unshare", "-rn"]
        script = "ip link set lo up && echo ready && exec sleep infinity"
        holder = commands.start(program=[*unshare, "sh", "-c", script])
        holder.wait_to_say("ready")
        self.pid = holder.process.pid
        self.prefix = ["nsenter", "-t", str(self.pid), "-U", "-n", "--preserve-credentials"]

    def ip(self, line):
        subprocess.run([*self.prefix, "ip", *line.split()], check=True)

    def wire(self, own_address, other, other_address):
        self.ip(f"link add name wire type veth peer name wire netns {other.pid}")
        for end, address in ((self, own_address), (other, other_address)):
            end.ip(f"address add {address}/24 dev wire")
            end.ip("link set wire up")


def make_certificates(folder, address, key=None, days_left=1):
    """Write ca.pem, and the cert.pem and key.pem of a server that it has signed."""

    def certify(name, key, extension):
        subject = x509.Name.from_rfc4514_string(f"CN={name}")
        issuer = x509.Name.from_rfc4514_string("CN=authority")
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            issuer,
            subject,
            key.public_key(),
            x509.random_serial_number(),
            now - timedelta(days=9),
            now + timedelta(days=days_left),
        )
        builder = builder.add_extension(extension, critical=False)
        return builder.sign(ca_key, hashes.SHA256()).public_bytes(PEM)

    ca_key = ec.generate_private_key(ec.SECP256R1())
    key = key or ec.generate_private_key(ec.SECP256R1())
    names = [x509.DNSName("learner.test"), x509.IPAddress(ipaddress.ip_address(address))]
    folder.mkdir(exist_ok=True)
    (folder / "ca.pem").write_bytes(certify("authority", ca_key, x509.BasicConstraints(True, None)))
    (folder / "cert.pem").write_bytes(certify("learner", key, x509.SubjectAlternativeName(names)))
    (folder / "key.pem").write_bytes(
        key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
