import tempfile

import pytest

from laststep_store.kv.etcd.connection import Connection
from tests.support.etcd import write_certificates


def read(**values):
    return Connection.from_environ({f"LASTSTEP_STORE_{k}": v for k, v in values.items()})


def test_settings_as_people_type_them_equal_clean_ones():
    typed = read(ENDPOINTS=" http://a:1/, http://b:2,\n", USERNAME="root\n", PASSWORD="hush\r\n")
    assert typed == Connection(("http://a:1", "http://b:2"), username="root", password="hush")
    assert Connection.from_environ(typed.to_environ()) == typed
    assert "hush" not in repr(typed)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({}, "ENDPOINTS is not set"),
        ({"ENDPOINTS": "etcd:2379"}, "'etcd:2379' is not an http"),
        ({"ENDPOINTS": "https://a", "USERNAME": "root"}, "PASSWORD must be set together"),
        ({"ENDPOINTS": "https://a", "CA": "/etc/ca.crt"}, "not usable PEM"),
    ],
)
def test_bad_settings_name_their_variable(values, message):
    with pytest.raises(ValueError, match=message):
        read(**values)


def test_a_client_key_is_loaded_where_no_folder_can_be_written(tmp_path, monkeypatch):
    write_certificates(tmp_path)
    cert, key = ((tmp_path / f"member.{kind}").read_text() for kind in ("crt", "key"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))

    assert read(ENDPOINTS="https://a", CERT=cert, KEY=key).key == key.strip()
    with pytest.raises(ValueError, match="not usable PEM"):
        read(ENDPOINTS="https://a", CERT=(tmp_path / "ca.crt").read_text(), KEY=key)
