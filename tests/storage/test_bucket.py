"""What only a bucket has: a network that fails, URLs, and a staging directory."""

import asyncio
import os
import random
import ssl

import pytest

from laststep_common.formats import done_files
from laststep_sidecar.storage.backends import bucket as buckets
from laststep_sidecar.storage.backends import parallel
from laststep_sidecar.storage.backends.bucket import PART_BYTES, Bucket
from laststep_sidecar.storage.backends.interface import Unstorable
from laststep_sidecar.storage.locations import open_pod_tiers, open_repository
from laststep_sidecar.storage.repository import Damage
from laststep_sidecar.storage.shards import MAX_FILES
from laststep_sidecar.storage.tiers.stored import StorageTier, download
from tests.storage.runs import VolumePlace, laststep
from tests.storage.shards import NAME, described, draft_of, never
from tests.support import s3
from tests.support.etcd import write_certificates

LARGE = random.Random(0).randbytes(2 * PART_BYTES + 1)


@pytest.fixture
def here(tmp_path):
    return VolumePlace(tmp_path / "here")


@pytest.fixture
def there(tmp_path):
    return VolumePlace(tmp_path / "there")


async def upload(bucket, directory, declared=()):
    """Seals the save in a staging directory, uploads it, and returns its files."""
    disk = open_pod_tiers(directory.url, None).disk
    shard = await disk.seal(draft_of(declared))
    await StorageTier(open_repository(bucket.url)).put(shard, disk, never)
    return shard.result.files


async def fetch(bucket, directory, files):
    disk = open_pod_tiers(directory.url, None).disk
    await download(disk, open_repository(bucket.url), NAME, list(files))


@pytest.mark.parametrize("fault", ["throttle", "drop", "mute"])
async def test_every_request_may_fail_once(proxy, bucket, here, there, fault):
    contents = {"large": LARGE, "small": b"x", "empty": b""}
    for name, data in contents.items():
        here.write(f"{NAME}/{name}", data)
    files = Bucket(bucket.url)
    proxy.inject_once_per_request(fault)

    await files.create("owner", b"us")
    uploaded = await upload(bucket, here)
    await fetch(bucket, there, uploaded)

    assert set(uploaded) == {described(name, data) for name, data in contents.items()}
    assert {name: there.read(f"{NAME}/{name}") for name in contents} == contents
    assert await files.folders() == [NAME]
    await files.delete_folder(NAME)
    assert list(bucket.snapshot()) == ["owner"]
    assert sum("partNumber" in request.query for _, request in proxy.faults) >= 3


async def test_an_upload_outlasts_a_spell_of_throttling(proxy, bucket, here):
    here.write(f"{NAME}/a", b"x")
    proxy.rule = lambda request: "throttle" if len(proxy.faults) < 12 else None

    assert await upload(bucket, here) == (described("a", b"x"),)
    assert (len(proxy.faults), bucket.read(f"{NAME}/a")) == (12, b"x")


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr(buckets, "RETRY_PAUSES_SECONDS", (0, 0, 0), raising=False)


@pytest.mark.usefixtures("no_pauses")
@pytest.mark.parametrize(
    "fault",
    ["400 RequestTimeout", "400 IncompleteBody", "400 ExpiredToken", "404 NoSuchUpload", "babble"],
)
async def test_a_passing_error_that_obstore_does_not_retry_fails_no_write(
    proxy, bucket, here, fault
):
    contents = {"large": LARGE, "small": b"x"}
    for name, data in contents.items():
        here.write(f"{NAME}/{name}", data)

    def fail_each_object_once(request):
        struck = any(request.path == earlier.path for _, earlier in proxy.faults)
        is_due = "partNumber=2" in request.query or not request.query
        return fault if request.method == "PUT" and is_due and not struck else None

    proxy.rule = fail_each_object_once
    await upload(bucket, here)
    await Bucket(bucket.url).write("note", b"hello")

    assert {name: bucket.read(f"{NAME}/{name}") for name in contents} == contents
    assert (bucket.read("note"), len(proxy.faults)) == (b"hello", 3)


@pytest.mark.usefixtures("no_pauses")
@pytest.mark.parametrize(("code", "tries"), [("RequestTimeout", 4), ("InvalidArgument", 1)])
async def test_an_error_that_stays_fails_the_upload_by_its_name(proxy, bucket, here, code, tries):
    here.write(f"{NAME}/a", b"x")
    proxy.rule = lambda request: f"400 {code}" if request.method == "PUT" else None

    with pytest.raises(OSError, match=code):
        await upload(bucket, here)
    assert len(proxy.faults) == tries


async def test_a_refused_upload_counts_only_if_its_twin_is_there(proxy, bucket, here):
    here.write("a", b"same")
    files = Bucket(bucket.url)
    proxy.rule = lambda request: "deny" if request.method == "PUT" else None

    with (here.path / "a").open("rb") as source:
        with pytest.raises(OSError, match="403"):
            await files.upload(source, "a", never)
        bucket.write("a", b"same")
        await files.upload(source, "a", never)
    assert len(proxy.faults) == 2


async def test_a_bucket_that_forbids_deleting_is_not_taken_for_one_that_is_away(proxy, bucket):
    proxy.rule = lambda r: "deny" if r.method == "DELETE" or "delete" in r.query else None

    await Bucket(bucket.url).probe(write=True)

    assert len(proxy.faults) == len(bucket.snapshot()) == 1


async def test_a_save_that_the_ranks_have_begun_to_delete_does_not_count_as_uploaded(bucket, here):
    here.write(f"{NAME}/what-is-left", b"x")
    here.write(f"{done_files.folder(NAME)}/{done_files.SUPERSEDED}", b"")

    with pytest.raises(FileNotFoundError, match="no longer in the staging directory"):
        await upload(bucket, here)


async def test_transfers_together_stay_within_their_budget():
    budget, held, peaks = parallel.Budget(10), [], []

    async def transfer(size):
        async with budget.taking(size):
            held.append(size)
            peaks.append(sorted(held))
            await asyncio.sleep(0)
            held.remove(size)

    await parallel.each(map(transfer, [4, 6, 5, 25, 1]), at_once=5)
    assert peaks == [[4], [4, 6], [5], [25], [1]]


async def test_an_answer_that_is_cut_short_is_not_taken_for_damage(proxy, bucket, there):
    bucket.write(f"{NAME}/large", LARGE)
    proxy.inject_once_per_request("cut", lambda request: request.method == "GET")

    measured = await Bucket(bucket.url).measure(f"{NAME}/large")
    assert measured == described(f"{NAME}/large", LARGE)
    assert proxy.faults.pop()
    await fetch(bucket, there, [described("large", LARGE)])
    assert there.read(f"{NAME}/large") == LARGE
    assert proxy.faults


async def test_a_refusal_is_not_taken_for_a_missing_file(proxy, bucket, there):
    bucket.write(f"{NAME}/a", b"x")
    files = Bucket(bucket.url)
    proxy.rule = lambda request: "deny"

    for operation in files.read, files.measure, files.sizes, files.delete:
        with pytest.raises(OSError, match=f"(?s){bucket.url}.*403") as raised:
            await operation(f"{NAME}/a")
        assert "Debug source" not in str(raised.value)
    with pytest.raises(OSError, match="403"):
        await fetch(bucket, there, [described("a", b"x")])


async def test_a_server_without_conditional_writes_keeps_the_first_file(bucket, monkeypatch):
    monkeypatch.setenv("AWS_CONDITIONAL_PUT", "disabled")
    files = Bucket(bucket.url)
    await files.create("owner", b"first")
    await files.create("owner", b"second")
    assert await files.read("owner") == b"first"


async def test_the_client_s_variables_are_heeded(minio, bucket, monkeypatch, tmp_path):
    write_certificates(tmp_path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "member.crt", tmp_path / "member.key")
    untrusted = s3.Proxy(minio)
    untrusted.socket = context.wrap_socket(untrusted.socket, server_side=True)
    monkeypatch.setenv("AWS_ENDPOINT_URL", untrusted.url.replace("http:", "https:"))
    monkeypatch.setenv("AWS_ALLOW_INVALID_CERTIFICATES", "true")
    monkeypatch.setenv("AWS_TIMEOUT", "1ns")
    with untrusted:
        await Bucket(bucket.url).write("note", b"hello")
    assert [request.method for request in untrusted.requests] == ["PUT"]


@pytest.mark.parametrize("setting", ["HTTP2_MAX_FRAME_SIZE", "READ_TIMEOUT", "HTTP1_ONLY"])
def test_a_client_variable_that_cannot_be_read_is_quoted(monkeypatch, setting):
    monkeypatch.setenv(f"AWS_{setting}", "plenty")
    with pytest.raises(OSError, match="plenty"):
        Bucket("s3://any/gpt")


def test_a_missing_bucket_is_named():
    async def open_and_write():
        await Bucket("s3://absent/run").write("a", b"")

    with pytest.raises(OSError, match=r"(?s)s3://absent/run.*NoSuchBucket") as raised:
        asyncio.run(open_and_write())
    assert "Debug source" not in str(raised.value)
    listed = laststep("checkpoints", "s3://absent/run")
    assert listed.exit_code == 1
    assert "NoSuchBucket" in listed.stderr


@pytest.mark.parametrize("prefix", ["", "run #1", "lr?3", "50%", "a%20b", "é/模型", "a\\b"])
async def test_a_path_is_taken_literally(minio, prefix):
    name = minio.new_bucket()
    files = Bucket(f"s3://{name}/{prefix}".rstrip("/"))

    await files.write("f/a", b"x")

    [found] = minio.client(name).list().collect()
    assert found["path"] == f"{prefix}/f/a".lstrip("/")
    assert (await files.folders(), await files.sizes("f")) == (["f"], {"a": 1})


async def test_the_folder_objects_of_other_tools_are_no_files(minio, bucket):
    for folder in "f/", "f/full/", "f/hollow/":
        minio.put_empty(f"{bucket.name}/runs/job/{folder}")
    bucket.write("f/full/empty", b"")

    assert await Bucket(bucket.url).sizes("f") == {"full/empty": 0}


async def test_a_fetch_keeps_what_is_whole_and_replaces_the_rest(proxy, bucket, there):
    for name, local in {"whole": b"good", "flipped": b"gold", "cut": b"go"}.items():
        bucket.write(f"{NAME}/{name}", b"good")
        there.write(f"{NAME}/{name}", local)
    names = ["whole", "flipped", "cut"]

    await fetch(bucket, there, [described(name, b"good") for name in names])

    assert [there.read(f"{NAME}/{name}") for name in names] == [b"good"] * 3
    assert {request.path.rpartition("/")[2] for request in proxy.requests} == {"flipped", "cut"}


@pytest.mark.parametrize(
    ("stored", "problem"),
    [(None, "is missing"), (b"go", "has 2 bytes instead of 4"), (b"gold", "does not match")],
)
async def test_a_fetch_names_a_damaged_object(bucket, there, stored, problem):
    if stored:
        bucket.write(f"{NAME}/a", stored)
    with pytest.raises(Damage, match=f"{NAME}/a {problem}"):
        await fetch(bucket, there, [described("a", b"good")])


@pytest.mark.parametrize(
    ("declared", "problem"),
    [(described("a", b"longer"), "a has 1 bytes, but 6"), (described("b", b""), "b was declared")],
)
async def test_a_false_declaration_fails_the_upload(bucket, here, declared, problem):
    here.write(f"{NAME}/a", b"x")
    with pytest.raises(Unstorable, match=problem):
        await upload(bucket, here, [declared])
    assert bucket.snapshot() == {}


async def test_a_link_fails_the_upload_rather_than_the_resume(bucket, here):
    here.write(f"{NAME}/deep/a", b"x")
    (here.path / NAME / "deep/latest").symlink_to("a")
    with pytest.raises(Unstorable, match="deep/latest is a symbolic link"):
        await upload(bucket, here)


@pytest.mark.parametrize("name", ["a\nb", os.fsdecode(b"a\xff")])
async def test_a_name_that_no_object_can_have_fails_the_upload(bucket, here, name):
    here.write(f"{NAME}/{name}", b"x")
    with pytest.raises(Unstorable, match="is not UTF-8, or has a control character"):
        await upload(bucket, here)


@pytest.mark.parametrize(
    ("count", "stem", "problem"),
    [(MAX_FILES + 1, "", "4096 files"), (1100, "x" * 240, "names")],
)
async def test_too_many_files_are_refused_before_any_is_sent(bucket, here, count, stem, problem):
    for number in range(count):
        here.write(f"{NAME}/{stem}{number}", b"")
    with pytest.raises(Unstorable, match=problem):
        await upload(bucket, here)
    assert bucket.snapshot() == {}
