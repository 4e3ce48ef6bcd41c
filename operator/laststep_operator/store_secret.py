"""Creates the bundled store's certificate and root password, unless their Secret exists.

Usage: python -m laststep_operator.store_secret NAMESPACE NAME HOST...

It runs in the cluster, before the operator. If the Helm chart generated the credentials, it would
render differently every time.
"""

import asyncio
import base64
import datetime
import ipaddress
import os
import secrets
import sys
from collections.abc import Sequence

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from laststep_operator.kube.client import Api, ApiError, core_path, load_configuration

VALID_DAYS = 3650


def generate(hosts: Sequence[str]) -> dict[str, bytes]:
    """Returns the Secret's data: a new CA, a certificate for `hosts`, its key, and a password.

    The CA's key is discarded, so nobody can issue a certificate for another etcd member.
    """
    ca_key, key = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
    ca_name = "laststep-etcd-ca"
    now = datetime.datetime.now(datetime.UTC)

    def sign(name: str, owner: ec.EllipticCurvePrivateKey, *more: x509.ExtensionType) -> bytes:
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, ca_name)]),
            subject_name=x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)]),
            public_key=owner.public_key(),
            serial_number=x509.random_serial_number(),
            # Another node's clock may be behind.
            not_valid_before=now - datetime.timedelta(days=1),
            not_valid_after=now + datetime.timedelta(days=VALID_DAYS),
        )
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(owner.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()),
            *more,
        ):
            critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
            builder = builder.add_extension(extension, critical)
        return builder.sign(ca_key, hashes.SHA256()).public_bytes(Encoding.PEM)

    signs_certificates = x509.KeyUsage(
        digital_signature=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
    # No wildcard: etcd would need reverse DNS to match it to a peer's address.
    names = [x509.IPAddress(ipaddress.ip_address("127.0.0.1")), *map(x509.DNSName, hosts)]
    uses = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    return {
        "ca.crt": sign(ca_name, ca_key, x509.BasicConstraints(True, None), signs_certificates),
        "tls.crt": sign(
            "laststep-etcd", key, x509.SubjectAlternativeName(names), x509.ExtendedKeyUsage(uses)
        ),
        "tls.key": key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
        "password": secrets.token_hex(24).encode(),
    }


async def ensure(api: Api, namespace: str, name: str, hosts: Sequence[str]) -> None:
    """Creates the Secret with newly generated credentials, unless the Secret exists."""
    path = core_path(namespace, "secrets")
    if await api.find(f"{path}/{name}"):
        return
    secret = {
        # Without the release's labels, by which Argo CD would claim it and then prune it.
        "metadata": {"name": name, "labels": {"app.kubernetes.io/managed-by": "laststep"}},
        "type": "kubernetes.io/tls",
        "data": {key: base64.b64encode(value).decode() for key, value in generate(hosts).items()},
    }
    try:
        await api.request("POST", path, secret)
    except ApiError as error:
        # Another replica was first.
        if error.reason != "AlreadyExists":
            raise


async def main(namespace: str, name: str, *hosts: str) -> None:
    """Connects to the API server, and creates the Secret unless it exists."""
    async with Api(await load_configuration(os.environ.get("KUBECONFIG") or None)) as api:
        await ensure(api, namespace, name, hosts)


if __name__ == "__main__":
    try:
        asyncio.run(main(*sys.argv[1:]))
    except ApiError as refusal:
        sys.exit(f"cannot create the store's Secret {sys.argv[2]}: {refusal}")
