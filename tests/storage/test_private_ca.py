"""Tests a bucket whose server has a certificate from a private CA."""

import asyncio
import random

import pytest

from laststep_sidecar.storage.backends.bucket import PART_BYTES, Bucket
from tests.storage.shards import never
from tests.support import s3
from tests.support.etcd import write_certificates

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    with s3.Minio(tmp_path_factory.mktemp("minio-tls"), tls=True) as server:
        yield server


@pytest.fixture
def other_ca(tmp_path):
    write_certificates(tmp_path)
    return tmp_path / "ca.crt"


async def test_a_file_makes_the_round_trip_with_the_ca_in_a_bundle(
    minio, other_ca, monkeypatch, tmp_path
):
    bundle = tmp_path / "bundle.pem"
    bundle.write_text(f"{other_ca.read_text()}# Our own CA\n{minio.ca.read_text()}")
    monkeypatch.setenv("AWS_CA_BUNDLE", str(bundle))
    monkeypatch.delenv("AWS_ALLOW_HTTP")
    data = random.Random(0).randbytes(PART_BYTES + 1)
    (tmp_path / "sent").write_bytes(data)
    bucket = Bucket(f"s3://{minio.new_bucket()}/gpt")

    with (tmp_path / "sent").open("rb") as source, (tmp_path / "fetched").open("wb") as target:
        await bucket.upload(source, "step/shard", never)
        await bucket.download("step/shard", target)

    assert (tmp_path / "fetched").read_bytes() == data


@pytest.mark.parametrize("bundle", ["", "ca.crt", "missing.crt"])
def test_an_untrusted_server_is_refused_with_the_remedy(minio, other_ca, monkeypatch, bundle):
    monkeypatch.setenv("AWS_CA_BUNDLE", bundle and str(other_ca.with_name(bundle)))
    with pytest.raises(OSError, match=r"certificate is not trusted.*AWS_CA_BUNDLE"):
        asyncio.run(Bucket(f"s3://{minio.new_bucket()}/gpt").read("owner"))
